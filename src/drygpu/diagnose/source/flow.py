"""Where a value came from: a backward walk over the user's source, steered by what the snapshot holds."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterator
from pathlib import PurePath

from drygpu.diagnose.failure import Failure, Frame, Value
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.bindings import Binding

_MAX_STEPS = 600
_FILLERS = ("append", "extend", "insert", "add", "update", "setdefault", "appendleft")
# Methods that a tensor or a container has too: a function of the user's with such a name is no evidence.
_COMMON = ("to", "cuda", "cpu", "get", "items", "values", "append", "update", "mean", "sum", "split", "load", "step")


class Flow:
    def __init__(self, failure: Failure):
        self.failure = failure
        self.sources = failure.sources
        sited = ((frame, self.sources.at(frame.site)) for frame in failure.user_frames)
        # The user's frames, innermost first, each with the expression that it was running.
        self.stack: list[tuple[Frame, ast.AST]] = [(frame, node) for frame, node in sited if node]
        self._entered: dict[ast.AST, ast.Call] = {}  # the call through which the walk went into a function
        for position, (frame, node) in enumerate(self.stack[1:], 1):
            if frame.span is None:  # of the line's calls, the running one is that of the next frame's function
                inner = syntax.scope_of(self.stack[position - 1][1])
                calls = (each for each in self.sources.candidates(frame.site) if isinstance(each, ast.Call))
                self.stack[position] = (frame, next((call for call in calls if inner in self.callees(call)), node))

    @property
    def crash(self) -> ast.AST | None:
        return self.stack[0][1] if self.stack and self.stack[0][0] is self.failure.user_frames[0] else None

    def running(self, scope: ast.AST) -> list[tuple[Frame, ast.AST]]:
        return [(frame, node) for frame, node in self.stack if syntax.scope_of(node) is scope]

    def value(self, node: ast.AST | None, even_if_rebound: bool = False) -> Value | None:
        """What a name, or a chain of attributes and subscripts, held when the program was at that node."""
        if isinstance(node, ast.Constant):
            return Value("scalar", type(node.value).__name__, {"value": node.value})
        if isinstance(node, ast.Name):
            return self._named(node, even_if_rebound)
        if isinstance(node, ast.Attribute):
            holder = self.value(node.value, even_if_rebound)
            if holder and holder.is_tensor and node.attr in ("device", "dtype"):
                return Value("scalar", node.attr, {"value": holder.facts.get(node.attr)})
            return (
                holder
                if holder and holder.is_tensor and node.attr == "data"
                else holder and holder.members.get(node.attr)
            )
        if isinstance(node, ast.Subscript) and (holder := self.value(node.value, even_if_rebound)):
            key = key.value if (key := self.value(node.slice)) else syntax.literal(node.slice)
            if isinstance(key, int) and key < 0:
                key += holder.facts.get("length", len(holder.facts.get("registered", ())))
            return holder.members.get(str(key))
        return None

    def _named(self, use: ast.Name, even_if_rebound: bool) -> Value | None:
        own = syntax.scope_of(use)
        if use.id == "self" and not any(frame.locals for frame, _ in self.running(own)):
            return self._instance_of(syntax.class_of(use))
        if bindings.in_comprehension(use):
            frames = (
                frame for frame, node in self.running(own) if syntax.statement_of(node) is syntax.statement_of(use)
            )
            return next((frame.locals[use.id] for frame in frames if use.id in frame.locals), None)
        for scope in (
            own,
            *(above for above in syntax.ancestors(own) if isinstance(above, syntax.Function | ast.Module)),
        ):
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
                passed = [bindings.argument_for(use.id, scope, call) for call in self.callers(scope)]
                return found, [argument for arguments in passed for argument in arguments]
            if found or isinstance(scope, ast.Module):
                break
            scope = syntax.scope_of(scope)
            found = bindings.all_in(scope, use.id)[::-1]
        return found or self._imported(use), []

    def _imported(self, use: ast.Name) -> list[Binding]:
        for node in syntax.within(self.sources.tree(syntax.file_of(use)) or use):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if use.id == (alias.asname or alias.name) or alias.name == "*":
                        name = use.id if alias.name == "*" else alias.name
                        if found := self._global(str(node.module).rpartition(".")[2], name):
                            return found
        return []

    def _global(self, module: str, name: str) -> list[Binding]:
        for file in self.sources.texts:
            path = PurePath(file)
            if module == (path.parent.name if path.stem == "__init__" else path.stem) and (
                tree := self.sources.tree(file)
            ):
                return bindings.all_in(tree, name)[::-1]
        return []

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
        return self.sources.calls(name) if name and name not in _COMMON and name != "forward" else []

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
        if target and target.sort in ("module", "object") and target.type != "type":
            name, holder = "forward" if target.is_module else "__call__", target
        elif (
            not name
            or (holder is None and name in _COMMON)
            or syntax.text(call.func).startswith(("torch.", "F.", "np."))
            or (holder and holder.sort in ("tensor", "container", "scalar"))
        ):
            return []
        found = [node for node in self.sources.named(name) if isinstance(node, ast.FunctionDef)]
        if holder and holder.type not in ("module", "type"):
            bases = holder.facts.get("bases", [])
            methods = {owner.name: node for node in found if (owner := syntax.class_of(node))}
            return [methods[base] for base in bases if base in methods][:1]
        if isinstance(call.func, ast.Name):
            found = [node for node in found if not isinstance(syntax.parent(node), ast.ClassDef)]
        return [node for node in found if syntax.file_of(node) == syntax.file_of(call)] or found

    def results(self, call: ast.Call) -> list[ast.expr]:
        """What the user's function behind a call returns or yields, last first."""
        found = []
        for function in self.callees(call):
            if not self.running(function):
                self._entered.setdefault(function, call)
            exits = (node for node in reversed(syntax.within(function)) if isinstance(node, ast.Return | ast.Yield))
            found += [node.value for node in exits if node.value]
        return found

    def bound(self, binding: Binding) -> list[ast.expr]:
        """The expressions behind a binding, narrowed to its own part of an unpacked value where that can be told."""
        values = [binding.value] if binding.value else []
        for index in binding.path:
            values = [part for value in values for part in self._part(value, index, depth=0)]
        return values

    def _part(self, whole: ast.expr, index: int, depth: int) -> list[ast.expr]:
        if isinstance(whole, ast.Tuple) and index < len(whole.elts):
            return [whole.elts[index]]
        if isinstance(whole, ast.Call) and depth < 3:
            if syntax.called(whole) in ("zip", "TensorDataset") and index < len(whole.args):
                return [whole.args[index]]
            if syntax.called(whole) == "enumerate" and whole.args:
                return [whole.args[0] if index else whole]
            if results := self.results(whole):
                return [part for result in results for part in self._part(result, index, depth + 1)]
        return [whole]

    def stores(self, use: ast.Attribute) -> list[Binding]:
        """The assignments to an attribute of this name; to `self`'s, those of its own class if it has any."""
        nodes = self.sources.named(use.attr)
        found = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
        own = [node for node in found if syntax.class_of(node) is syntax.class_of(use)]
        assigned = [
            bindings.binding_of(node) for node in reversed(own if own and syntax.text(use.value) == "self" else found)
        ]
        if not assigned and isinstance(use.value, ast.Name):
            assigned = self._global(use.value.id, use.attr)
        for file, text in () if assigned else self.sources.texts.items():
            if use.attr in text and (tree := self.sources.tree(file)):
                classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
                assigned += [binding for each in classes for binding in bindings.all_in(each, use.attr)]
        return assigned

    def fillings(self, container: ast.Name | ast.Attribute) -> list[ast.expr]:
        """What was put into a container: by `append` and its like, or by assigning to an item."""
        name, found = syntax.text(container), []
        region = syntax.class_of(container) if isinstance(container, ast.Attribute) else None
        for node in syntax.everything_in(region or syntax.scope_of(container)):
            holder = syntax.receiver(node)
            if (
                isinstance(node, ast.Call)
                and holder
                and syntax.called(node) in _FILLERS
                and syntax.text(holder) == name
            ):
                found += node.args[-1:]
            elif (
                isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and syntax.text(node.value) == name
            ):
                found += self.bound(bindings.binding_of(node))
        return found

    def inputs(self, node: ast.AST) -> list[ast.AST]:
        """One step back: the expressions that this one's value may come from."""
        if isinstance(node, ast.Name):
            found, passed = self.definitions(node)
            return [*(value for binding in found for value in self.bound(binding)), *passed, *self.fillings(node)]
        if isinstance(node, ast.Attribute):
            stored = (
                [value for binding in self.stores(node) for value in self.bound(binding)] if node.attr != "data" else []
            )
            return [*stored, *self.fillings(node)] or [node.value]
        if isinstance(node, ast.Call):
            return [*(self.results(node) or operands(node))]
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
            return [node.elt]
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr) and not _is_target(child)]

    def upstream(self, *starts: ast.AST | None) -> Iterator[ast.AST]:
        """These expressions and all that they may come from, nearest first."""
        pending = collections.deque(start for start in starts if start)
        seen = set(pending)
        while pending and len(seen) < _MAX_STEPS:
            yield (node := pending.popleft())
            fresh = [earlier for earlier in self.inputs(node) if earlier not in seen]
            seen.update(fresh)
            pending.extend(fresh)


def operands(node: ast.AST) -> list[ast.AST]:
    """What the operation at a node was given: for a method call, its object too."""
    if isinstance(node, ast.Call):
        holder = syntax.receiver(node)
        return [*([holder] if holder else []), *node.args, *(given.value for given in node.keywords)]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _is_target(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)
