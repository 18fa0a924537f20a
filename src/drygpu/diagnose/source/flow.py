"""Where a value came from: a backward walk over the user's source, steered by a failure's snapshot if there is one."""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable, Iterable, Iterator

from drygpu.diagnose.failure import Failure, Frame, Value
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.bindings import Binding
from drygpu.idioms import MOVES

_MAX_STEPS = 1500  # bounds the time spent in a large project, where everything leads to everything
_MAX_HELPERS = 3  # that a tuple is followed through; the limit ends a function that returns its own result
_LAUNCHERS = ("spawn", "start_processes", "Process")
_FILLERS = ("append", "extend", "insert", "add", "update", "setdefault", "appendleft")
# Methods that a tensor or a container has too: such a name alone does not show that the user's function is called.
_COMMON = ("to", "cuda", "cpu", "get", "items", "values", "append", "update", "mean", "sum", "split", "load", "step")


class Flow:
    def __init__(self, evidence: Failure | syntax.Sources):
        """A hang has no snapshot, so it gives the sources alone. Then the stack is empty and no value is known."""
        self._failure = evidence if isinstance(evidence, Failure) else None
        self.sources = evidence.sources if isinstance(evidence, Failure) else evidence
        sited = ((frame, self.sources.at(frame.site)) for frame in (self._failure.user_frames if self._failure else ()))
        # The user's frames, innermost first, each with the expression that it was running.
        self.stack: list[tuple[Frame, ast.AST]] = [(frame, node) for frame, node in sited if node]
        self._mentioned: dict[ast.AST, bool] = {}
        self._entered: dict[ast.AST, ast.Call] = {}  # the call through which the walk went into a function
        for position, (frame, node) in enumerate(self.stack[1:], 1):
            if frame.site.column is None:  # of the line's calls, the running one is that of the next frame's function
                inner = syntax.scope_of(self.stack[position - 1][1])
                calls = syntax.calls_among(self.sources.candidates(frame.site))
                self.stack[position] = (frame, next((call for call in calls if inner in self.callees(call)), node))

    @property
    def failure(self) -> Failure:
        assert self._failure is not None
        return self._failure

    @property
    def crash(self) -> ast.AST | None:
        return self.stack[0][1] if self.stack and self.stack[0][0] is self.failure.user_frames[0] else None

    @property
    def crash_operands(self) -> list[ast.AST]:
        return operands(self.crash) if self.crash else []

    @property
    def running_nodes(self) -> list[ast.AST]:
        """The expression that each of the user's frames was running, innermost first."""
        return [node for _, node in self.stack]

    def running(self, scope: ast.AST) -> list[tuple[Frame, ast.AST]]:
        return [(frame, node) for frame, node in self.stack if syntax.scope_of(node) is scope]

    def value(self, node: ast.AST | None, even_if_rebound: bool = False) -> Value | None:
        """What a name, or a chain of attributes and subscripts, held when the program was at that node."""
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str | None):
            return Value("scalar", type(node.value).__name__, value=node.value)
        if isinstance(node, ast.Name) and self._failure:
            return self._named(node, even_if_rebound)
        if isinstance(node, ast.Attribute):
            holder = self.value(node.value, even_if_rebound)
            if holder and holder.is_tensor and node.attr in ("device", "dtype"):
                return Value("scalar", node.attr, value=getattr(holder, node.attr))
            if holder and holder.is_tensor and node.attr == "data":
                return holder
            return holder and holder.members.get(node.attr)
        if isinstance(node, ast.Subscript) and (holder := self.value(node.value, even_if_rebound)):
            key = key.value if (key := self.value(node.slice)) else syntax.literal(node.slice)
            if isinstance(key, int) and key < 0:
                key += holder.length or len(holder.registered)
            return holder.members.get(str(key))
        return None

    def holds(self, node: ast.AST, tensor: Value) -> bool:
        """Whether an expression is that tensor, or a view of it."""
        value = self.value(node)
        return value is not None and value.is_tensor and value.same_memory(tensor)

    def _named(self, use: ast.Name, even_if_rebound: bool) -> Value | None:
        own = syntax.scope_of(use)
        if use.id == "self" and not any(frame.locals for frame, _ in self.running(own)):
            return self._instance_of(syntax.class_of(use))
        if bindings.in_comprehension(use):
            frames = (
                frame for frame, node in self.running(own) if syntax.statement_of(node) is syntax.statement_of(use)
            )
            return next((frame.locals[use.id] for frame in frames if use.id in frame.locals), None)
        outer = (above for above in syntax.ancestors(own) if isinstance(above, syntax.Function | ast.Module))
        for scope in (own, *outer):
            running, bound = self.running(scope), bindings.all_in(scope, use.id)
            if scope is own and running and not even_if_rebound:
                now = running[0][1]
                reached = syntax.start(now) if isinstance(now, ast.stmt) else syntax.end(now)
                if any(syntax.start(use) < binding.position < reached for binding in bound):
                    return None
            for frame, _ in running:
                if use.id in frame.locals:
                    return frame.locals[use.id]
            if isinstance(scope, ast.Module):
                return self.failure.globals.get(syntax.file_of(use), {}).get(use.id)
            if bound or bindings.parameter(scope, use.id):
                return None
        return None

    def _instance_of(self, definition: ast.ClassDef | None) -> Value | None:
        if definition is None:
            return None
        instances = self.failure.instances.get(definition.name, [])
        return self.failure.instance(definition.name) or (instances[0] if len(instances) == 1 else None)

    def definitions(self, use: ast.Name) -> tuple[list[Binding], list[ast.expr]]:
        """The bindings that may reach a name, latest first, and the arguments that it may have been passed as."""
        found, certain = bindings.reaching(use)
        scope = syntax.scope_of(use)
        while not certain:
            if isinstance(scope, syntax.Function) and bindings.parameter(scope, use.id):
                passed = [each for call in self.callers(scope) for each in bindings.argument_for(use.id, scope, call)]
                return found, [*passed, *self._launched_with(scope, use.id)]
            if found or isinstance(scope, ast.Module):
                break
            scope = syntax.scope_of(scope)
            found = bindings.of_global(scope, use.id)
        return found or self._imported(use), []

    def all_bindings(self, use: ast.Name) -> list[Binding]:
        """The bindings that may reach a name, with those from an earlier round of a loop."""
        found, _ = self.definitions(use)
        return [*found, *bindings.carried(use)]

    def _imported(self, use: ast.Name | ast.Attribute) -> list[Binding]:
        home, _, name = syntax.imported(use).rpartition(".")
        return bindings.of_global(module, name) if (module := self.sources.module(home)) else []

    def launches(self, function: ast.AST) -> Iterator[tuple[ast.Call, int]]:
        """The calls that start a function in new processes, each with how many leading arguments it supplies itself."""
        for call in self.sources.calls(*_LAUNCHERS):
            target = syntax.keyword(call, "fn") or syntax.argument(call, 0, "target")
            if syntax.word(target) == getattr(function, "name", None):
                yield call, int(syntax.called(call) != "Process")

    def _launched_with(self, function: syntax.Function, name: str) -> Iterator[ast.expr]:
        names = [each.arg for each in function.args.args]
        for call, supplied in self.launches(function):
            given = getattr(syntax.argument(call, 1, "args"), "elts", [])
            yield from (value for each, value in zip(names[supplied:], given, strict=False) if each == name)

    def callers(self, function: ast.AST) -> list[ast.Call]:
        """The call that is running a function; failing that, every call by its name."""
        if function in self._entered:
            return [self._entered[function]]
        name = getattr(function, "name", "")
        for position, (_, node) in enumerate(self.stack):
            if syntax.scope_of(node) is function:
                outer = next((call for _, call in self.stack[position:] if syntax.scope_of(call) is not function), None)
                if isinstance(outer, ast.Call) and self._is_call_of(outer, function):
                    return [outer]
                return []  # a library's callback: its arguments are not the ones that the user's outer call passed
        definition = syntax.class_of(function)
        if name == "__init__" and definition:
            name = definition.name
        calls = list(filter(self.may_run, self.sources.calls(name))) if name and name != "forward" else []
        on_self = [call for call in calls if _is_self(syntax.receiver(call))]
        others = [] if name in _COMMON else [call for call in calls if not syntax.is_library(call.func)]
        return [call for call in calls if (self.are_kin(function, call) if call in on_self else call in others)]

    def may_run(self, node: ast.AST) -> bool:
        """False in a plain function whose name the program never uses. A library may call any method."""
        for function in (above for above in syntax.ancestors(node) if isinstance(above, ast.FunctionDef)):
            if function.decorator_list or isinstance(syntax.parent(function), ast.ClassDef) or self.running(function):
                continue
            if function not in self._mentioned:
                names = map(syntax.word, self.sources.nodes(function.name))
                self._mentioned[function] = function.name in names
            if not self._mentioned[function]:
                return False
        return True

    def _is_call_of(self, call: ast.Call, function: ast.AST) -> bool:
        name, definition = getattr(function, "name", ""), syntax.class_of(function)
        if syntax.called(call) in (name, definition and name == "__init__" and definition.name):
            return True
        callee = self.value(call.func)
        if name in ("forward", "__call__"):
            return callee is None or callee.sort != "module" or self._runs_directly(callee, definition)
        return callee is not None and callee.sort == "callable"

    def _runs_directly(self, module: Value, definition: ast.ClassDef | None) -> bool:
        """Whether calling `module` hands its arguments to that class's forward, through wrappers at most."""
        inner = module.members.get("module") or module.members.get("_orig_mod") or module.members.get("0")
        if definition is None:
            return False
        return module.is_a(definition.name) or bool(inner and self._runs_directly(inner, definition))

    def callees(self, call: ast.Call) -> list[ast.FunctionDef]:
        """The user's functions that a call may run."""
        name, target, holder = syntax.called(call), self.value(call.func), self.value(syntax.receiver(call))
        if holder is None and name in MOVES:  # in `batch = batch.to(device)`, the result is of the same class
            result = self.value(syntax.receiver(call), even_if_rebound=True)
            holder = result if result and result.sort == "object" and result.users else None
        if target and target.sort in ("module", "object") and target.type != "type":
            name, holder = "forward" if target.is_module else "__call__", target
        elif (
            not name
            or (holder is None and name in _COMMON and not syntax.imported(call.func))
            or syntax.is_library(call.func)
            or (holder and holder.sort in ("tensor", "container", "scalar"))
        ):
            return []
        found = self.sources.functions(name)
        if holder and holder.type not in ("module", "type"):
            return self.methods(holder, name)
        if module := self.sources.module(syntax.imported(call.func).rpartition(".")[0]):
            return [node for node in found if syntax.parent(node) is module]
        if isinstance(call.func, ast.Name):
            found = [node for node in found if not isinstance(syntax.parent(node), ast.ClassDef)]
        elif _is_self(syntax.receiver(call)):
            found = [node for node in found if self.are_kin(node, call)]
        return [node for node in found if syntax.file_of(node) == syntax.file_of(call)] or found

    def are_kin(self, one: ast.AST, other: ast.AST) -> bool:
        """Whether two nodes can have the same `self`: their classes are one, or one derives from the other."""
        mine, theirs = syntax.class_of(one), syntax.class_of(other)
        return mine is None or theirs is None or theirs in self._bases(mine) or mine in self._bases(theirs)

    def _bases(self, definition: ast.ClassDef) -> list[ast.ClassDef]:
        found = [definition]
        for each in found:
            for base in (base for base in each.bases if not syntax.is_library(base)):
                named = self.sources.classes(syntax.imported(base).rpartition(".")[2] or syntax.word(base))
                found += [node for node in named if node not in found]
        return found

    def results(self, call: ast.Call) -> list[ast.expr]:
        """What the user's function behind a call returns or yields, last first."""
        found = []
        for function in self.callees(call):
            if not self.running(function):
                self._entered.setdefault(function, call)
            found += returned(function)
        return found

    def bound(self, binding: Binding) -> list[ast.expr]:
        """The expressions behind a binding, narrowed to its own part of an unpacked value if the source shows it."""
        values = [binding.value] if binding.value else []
        for index in binding.path:
            values = [part for value in values for part in self._part(value, index, depth=0)]
        return values

    def _part(self, whole: ast.expr, index: int, depth: int) -> list[ast.expr]:
        if isinstance(whole, ast.Tuple) and index < len(whole.elts):
            return [whole.elts[index]]
        if isinstance(whole, ast.Call) and depth < _MAX_HELPERS:
            if syntax.called(whole) in ("zip", "TensorDataset") and index < len(whole.args):
                return [whole.args[index]]
            if syntax.called(whole) == "enumerate" and whole.args:
                return [whole.args[0] if index else whole]
            if results := self.results(whole):
                return [part for result in results for part in self._part(result, index, depth + 1)]
        return [whole]

    def stores(self, use: ast.Attribute) -> list[Binding]:
        """The assignments to this attribute. `self.name` in a class that the object cannot be of is another one."""
        if syntax.is_library(use):
            return []
        holder = self.value(use.value)

        def may_be_the_same(store: ast.Attribute) -> bool:
            owner = syntax.class_of(store) if _is_self(store.value) else None
            if owner and holder and holder.type not in ("module", "type"):
                return holder.is_a(owner.name)
            return owner is None or not _is_self(use.value) or self.are_kin(store, use)

        found = [node for node in self.sources.stores(use.attr) if may_be_the_same(node) and self.may_run(node)]
        own = [node for node in found if _is_self(use.value) and _is_self(node.value)]
        assigned = [bindings.binding_of(node) for node in reversed(own or found)] or self._imported(use)
        for file, text in () if assigned else self.sources.texts.items():
            if use.attr in text and (tree := self.sources.tree(file)):
                classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
                assigned += [binding for each in classes for binding in bindings.all_in(each, use.attr)]
        return assigned

    def fillings(self, container: ast.Name | ast.Attribute) -> list[ast.expr]:
        """What was put into a container: by `append` and its like, or by assigning to an item."""
        name = syntax.text(container)
        found: list[ast.expr] = []
        region = syntax.class_of(container) if isinstance(container, ast.Attribute) else None
        for node in syntax.everything_in(region or syntax.scope_of(container)):
            holder = syntax.receiver(node)
            if holder and syntax.called(node) in _FILLERS and syntax.text(holder) == name:
                found += getattr(node, "args", [])[-1:]
            elif isinstance(node, ast.Subscript) and syntax.is_store(node) and syntax.text(node.value) == name:
                found += self.bound(bindings.binding_of(node))
        return found

    def _option_defaults(self, name: str) -> Iterator[ast.expr]:
        """argparse turns `--name` into an attribute."""
        for call in self.sources.calls("add_argument"):
            names = (str(syntax.literal(each)).lstrip("-").replace("-", "_") for each in call.args)
            if name in names and (default := syntax.keyword(call, "default")):
                yield default

    def methods(self, instance: Value, *names: str) -> list[ast.FunctionDef]:
        """The user's definitions of these methods that an object of the snapshot runs."""
        found = []
        for name in names:
            by_class = {owner.name: node for node in self.sources.functions(name) if (owner := syntax.class_of(node))}
            found += [by_class[base] for base in instance.bases if base in by_class][:1]
        return found

    def callbacks(self, node: ast.AST, names: tuple[str, ...]) -> list[ast.AST]:
        """What the user's code returns when a library calls it through this value.

        That is a function that is passed on, or the methods with these `names` of a model's layers or of a data set.
        """
        held = self.value(node.func if isinstance(node, ast.Call) else node)
        functions = [each for part in (held.modules() if held else ()) for each in self.methods(part, *names)]
        is_passed = isinstance(node, ast.Name) and (held is None or held.sort == "callable")
        for each in self.sources.named(syntax.word(node)) if syntax.word(node) else ():
            if isinstance(each, ast.ClassDef) and isinstance(node, ast.Call) and not syntax.is_library(node.func):
                methods = (method for base in self._bases(each) for method in base.body)
                functions += [
                    method for method in methods if isinstance(method, ast.FunctionDef) and method.name in names
                ]
            elif isinstance(each, ast.FunctionDef) and is_passed and not syntax.class_of(each):
                functions.append(each)
        unknown = [node.func] if isinstance(node, ast.Call) and held is None else []  # a model that is gone by now
        return [*(value for function in functions for value in returned(function)), *unknown]

    def inputs(self, node: ast.AST) -> list[ast.AST]:
        """One step back: the expressions that this one's value may come from."""
        if isinstance(node, ast.Name):
            found, passed = self.definitions(node)
            values = (value for binding in (*found, *bindings.carried(node)) for value in self.bound(binding))
            return [*values, *passed, *self.fillings(node)]
        if isinstance(node, ast.Attribute):
            stores = self.stores(node) if node.attr != "data" else []
            given = [*(value for binding in stores for value in self.bound(binding)), *self.fillings(node)]
            return [*given] or [*self._option_defaults(node.attr), node.value]
        if isinstance(node, ast.Call):
            return [*(self.results(node) or operands(node))]
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
            return [node.elt]
        return syntax.expressions(node)

    def deciders(self, node: ast.AST) -> list[ast.AST]:
        """One step back, to all that decides a value or a length: conditions too, but not the choice of a device."""
        found = [each for each in self.inputs(node) if not _only_places(each, node)]
        if isinstance(node, ast.Name | ast.Attribute):
            if isinstance(node, ast.Name):
                bound = self.all_bindings(node)
            else:
                bound, found = self.stores(node), found if _is_self(node.value) else [*found, node.value]
            found += [test for each in bound if not each.loop for test in _conditions(each.target)]
            return found + [test for each in self.fillings(node) for test in _conditions(each, loops=True)]
        if not isinstance(node, ast.Call):
            return found + syntax.expressions(node)
        # An instance of one of the user's classes is asked for its items or its length, as a data set is.
        classes = self.sources.classes(syntax.called(node))
        methods = [each for cls in classes for each in cls.body if getattr(each, "name", "") in ("__iter__", "__len__")]
        for function in () if syntax.is_library(node.func) else (*self.callees(node), *methods):
            for each in syntax.within(function):
                if isinstance(each, ast.Return | ast.Yield | ast.YieldFrom | ast.Continue | ast.Break):
                    found += syntax.expressions(each) if function in methods else []
                    found += _conditions(each, loops=isinstance(each, ast.Yield | ast.YieldFrom))
        return found

    def upstream(
        self,
        *starts: ast.AST | None,
        through: Callable[[ast.AST], bool] | None = None,
        control: bool = False,
        entering: tuple[str, ...] = (),
    ) -> Iterator[ast.AST]:
        """These expressions and all that they may come from, nearest first.

        `through` says which ones to look behind. With `control` the walk follows `deciders` instead of `inputs`.
        With `entering` it also follows the `callbacks` of those names.
        """

        def step(node: ast.AST) -> list[ast.AST]:
            if through and not through(node):
                return []
            earlier = self.deciders(node) if control else self.inputs(node)
            return earlier + (self.callbacks(node, entering) if entering else [])

        return walk(starts, step)


def walk(starts: Iterable[ast.AST | None], step: Callable[[ast.AST], Iterable[ast.AST | None]]) -> Iterator[ast.AST]:
    """These nodes and all that `step` leads to from them, nearest first."""
    pending = collections.deque(filter(None, starts))
    seen = set(pending)
    while pending and len(seen) < _MAX_STEPS:
        yield (node := pending.popleft())
        fresh = [each for each in dict.fromkeys(step(node)) if each and each not in seen]
        pending.extend(fresh)
        seen.update(fresh)


def operands(node: ast.AST) -> list[ast.AST]:
    """What the operation at a node was given: for a method call, its object too."""
    if isinstance(node, ast.Call):
        holder = syntax.receiver(node)
        return [*([holder] if holder else []), *syntax.arguments(node)]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def returned(function: ast.AST) -> list[ast.expr]:
    """What a function returns or yields, last first."""
    exits = (node for node in reversed(syntax.within(function)) if isinstance(node, ast.Return | ast.Yield))
    return [node.value for node in exits if node.value]


def overwritten(node: ast.AST) -> ast.AST | None:
    """What a node changes in place: `x` in `x += 1`, `x.mul_(2)` or `init.zeros_(x)`, or an assigned member."""
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute | ast.Subscript):
        return node.targets[0]
    name = syntax.called(node)
    in_place = name.endswith("_") and not name.endswith("__")
    return next((each for each in operands(node) if not syntax.is_library(each)), None) if in_place else None


def tensor_arguments(collective: ast.Call) -> list[ast.expr]:
    """The arguments of a collective that may be its tensors."""
    others = ("group", "op", "src", "dst", "async_op", "tag", "device_ids", "output_device")
    named = (given.value for given in collective.keywords if given.arg not in others)
    return [value for value in (*collective.args[:2], *named) if syntax.literal(value) is None]


def _is_self(node: ast.AST | None) -> bool:
    return getattr(node, "id", None) == "self"


def _only_places(argument: ast.AST, call: ast.AST) -> bool:
    """Whether an argument says where a tensor goes, which has no part in its values."""
    if argument in (syntax.keyword(call, "device"), syntax.keyword(call, "device_ids")):
        return True
    is_dtype = isinstance(argument, ast.Attribute) and "device" not in argument.attr
    return syntax.called(call) in ("to", "cuda") and argument in getattr(call, "args", ()) and not is_dtype


def _conditions(node: ast.AST, *, loops: bool = False) -> Iterator[ast.AST]:
    for above in syntax.enclosing(node):
        if isinstance(above, ast.If) or (loops and isinstance(above, ast.While)):
            yield above.test
        elif loops and isinstance(above, ast.For):
            yield above.iter
