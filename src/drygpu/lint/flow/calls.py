"""Calls: following the project's own functions and classes, and handing the rest to what models them."""

from __future__ import annotations

import ast
import functools

from drygpu.idioms import COLLECTIVE_WORDS, FRAMEWORK_COLLECTIVES, MOVES, ON_ONE_RANK
from drygpu.lint.flow import containers, library, modules, tensors
from drygpu.lint.flow.conventions import by_name
from drygpu.lint.flow.definitions import Class, External, Function, Scope
from drygpu.lint.flow.devices import lose_track, numbered_gpu
from drygpu.lint.flow.distributed import pooled
from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.interpreter import DEEP_BUDGET, Frame, Interpreter
from drygpu.lint.flow.joins import EITHER, join
from drygpu.lint.flow.names import COMPILED, attribute, is_module_class, lineage, member, refine
from drygpu.lint.flow.objects import Checkpoint, Generator, Partial, Pool, Scaler, Super
from drygpu.lint.flow.placed import GUESS, PLACED, Built, Module, Object, Part, Tensor, tensors_in
from drygpu.lint.flow.project import Namespace
from drygpu.lint.flow.values import (
    FALSE,
    NONE,
    UNKNOWN,
    Const,
    Mapping,
    Sequence,
    Unknown,
    Value,
    clock,
    constant,
    unknown,
)
from drygpu.lint.source import SourceNode, last_name, statements_in

# How many calls deep a deep and a shallow walk go. Each call takes a dozen frames of Python's own limited stack.
_DEEP_CALLS, _SHALLOW_CALLS = 16, 3
_HELPER_STATEMENTS = 15  # a shallow walk follows a function of another file only if it is a small helper
_MODULE_ONLY_METHODS = frozenset(
    """parameters named_parameters eval train state_dict load_state_dict modules named_modules named_children
    get_submodule add_module""".split()
)
_NO_GRAD = ("no_grad", "inference_mode")
# The decorators that are known to leave autograd's mode as it is.
_KEEPS_GRAD = frozenset({"property", "cached_property", "staticmethod", "classmethod", "override", "main", "record"})


def evaluate_call(it: Interpreter, node: ast.Call) -> Value:
    target = node.func
    owner = it.evaluate(target.value) if type(target) is ast.Attribute else None
    callee = it.evaluate(target) if owner is None else UNKNOWN
    call = Call("", it.site(node), [])
    for argument in node.args:
        if type(argument) is ast.Starred:
            row = containers.items_of(it, it.evaluate(argument.value))
            call.open = call.open or not row.exact
            call.args += [item for item in row.items if row.exact or isinstance(item, (Module, Tensor))]
        else:
            call.args.append(it.evaluate(argument))
    for keyword in node.keywords:
        value = it.evaluate(keyword.value)
        if keyword.arg:
            call.kwargs[keyword.arg] = value
        elif isinstance(value, Mapping):
            call.kwargs.update({key: item for key, item in value.entries.items() if isinstance(key, str)})
            call.open = call.open or ... in value.entries
        else:
            call.open = True
    if owner is None:
        return invoke(it, callee, call)
    return _call_method(it, owner, target, call)  # type: ignore[arg-type]


def invoke(it: Interpreter, callee: Value, call: Call) -> Value:
    if isinstance(callee, External):
        return library.call_external(it, callee.name, call)
    if isinstance(callee, Module):
        return modules.forward(it, callee, call)
    if isinstance(callee, Function):
        if not _may_follow(it, callee, call):
            return _not_followed(it, call, callee)
        result = follow(it, callee, call)
        return modules.built(it, call, callee) if result is UNKNOWN else result
    if isinstance(callee, Class):
        return instantiate(it, callee, call)
    if isinstance(callee, Partial):
        fixed, args = callee.call, callee.call.args[1:] + call.args
        merged = Call("", call.site, args, fixed.kwargs | call.kwargs, open=call.open or fixed.open)
        return invoke(it, fixed.args[0], merged)
    if isinstance(callee, Object) and callee.cls and isinstance(own := member(it, callee.cls, "__call__"), Function):
        return invoke(it, own.bound(callee), call)
    if (callee.known_module or isinstance(callee, Tensor)) and (module := modules.as_module(it, callee, call.site)):
        refine(it, getattr(call.site.node, "func", None), module)
        return modules.forward(it, module, call)
    return _not_followed(it, call)


def instantiate(it: Interpreter, cls: Class, call: Call, *, always: bool = False) -> Value:
    if not (it.deep or always or cls.scope.source is it.frame.scope.source or "forward" in cls.members):
        return _not_followed(it, call)
    instance = modules.new_module(it, call.site, cls) if is_module_class(it, cls) else Object(call.site, cls=cls)
    initialiser = member(it, cls, "__init__")
    if isinstance(initialiser, Function):
        if always or (it.deep and _may_follow(it, initialiser, call)):
            follow(it, initialiser.bound(instance), call)
        elif isinstance(instance, Module):
            instance.opaque = True
            instance.weighted = initialiser.site.mentions(r"nn\.Parameter")
            instance.attributes.update({f"part{number}": part for number, part in enumerate(call.values)})
        else:
            return _not_followed(it, call)
    elif isinstance(instance, Module):
        _initialise_base(it, instance, call)
    elif "typing.NamedTuple" in lineage(it, cls) or (cls.node.decorator_list and "__post_init__" in cls.members):
        return _not_followed(it, call)
    elif cls.node.decorator_list:  # a dataclass, or like one
        fields = [item.target.id for item in cls.node.body if isinstance(item, ast.AnnAssign)]  # type: ignore[union-attr]
        instance.attributes.update(dict(zip(fields, call.args, strict=False)) | call.kwargs)
    return instance


def follow(it: Interpreter, function: Function, call: Call) -> Value:
    """Run one of the project's functions on these arguments."""
    node = function.node
    frame = Frame(Scope(function.scope.source, function.scope), function, call.site)
    if node in it.visits or (it.frame.function and not it.deep):
        it.budget -= function.site.cached(_size)
    it.visits[node] = it.visits.get(node, 0) + 1
    if isinstance(function.receiver, Module):
        it.methods.add(function.name)
    outer, started = it.frame, next(clock)
    grad, first_collective = it.world.grad, len(it.collectives)
    it.frame = frame
    it.frames.append(frame)
    _bind_arguments(it, function, call)
    if any(name in _NO_GRAD for name in function.decorators):
        it.world.grad = FALSE
    elif not _KEEPS_GRAD.issuperset(function.decorators):
        it.world.grad = UNKNOWN
    if isinstance(node, ast.Lambda):
        frame.returned.append(it.evaluate(node.body))
    else:
        it.tell("function", function)
        if it.execute(node.body) is None:
            frame.returned.append(NONE)
    if ON_ONE_RANK.intersection(function.decorators):
        it.tell("one_rank_only", function, it.collectives[first_collective:])
    for divergence in frame.divergences:
        divergence.skipped = it.collectives[divergence.position :]
        it.tell("divergence", divergence)
    it.frames.pop()
    it.frame = outer
    if function.decorators:
        it.world.grad = grad
    if frame.yielded:
        return UNKNOWN if "contextmanager" in function.decorators else Sequence(tuple(frame.yielded), exact=False)
    return functools.reduce(functools.partial(_join_results, started=started), frame.returned or [UNKNOWN])


def _join_results(one: Value, other: Value, started: int) -> Value:
    # `if not is_initialized(): return 0` before `return get_rank() == 0` is still a question about the rank.
    if isinstance(one, Const) != isinstance(other, Const) and (one.varies or other.varies) == "rank":
        return one if one.varies else other
    return join(one, other, started)


def _bind_arguments(it: Interpreter, function: Function, call: Call) -> None:
    signature, names = function.node.args, it.frame.scope.names
    given = call.args if function.receiver is None else [function.receiver, *call.args]
    positional = signature.posonlyargs + signature.args
    defaults = [None] * (len(positional) - len(signature.defaults)) + signature.defaults + signature.kw_defaults
    for number, (parameter, default) in enumerate(zip(positional + signature.kwonlyargs, defaults, strict=True)):
        value = call.kwargs.get(parameter.arg)
        if value is None and number < len(positional) and number < len(given):
            value = given[number]
        if value is None and default is not None and not call.open:
            value = it.evaluate(default)
        if value is None or value is UNKNOWN:
            value = by_name(it, parameter.arg, SourceNode(function.scope.source, parameter))
            if value is UNKNOWN and _is_tensor_annotation(parameter.annotation):
                value = Tensor()
        names[parameter.arg] = value
    if signature.vararg:
        rest = tuple(given[len(positional) :])
        names[signature.vararg.arg] = Sequence((*rest, UNKNOWN) if call.open else rest, exact=not call.open)
    if signature.kwarg:
        extra: dict[object, Value] = {key: value for key, value in call.kwargs.items() if key not in names}
        names[signature.kwarg.arg] = Mapping(extra | {...: UNKNOWN} if call.open else extra)


def _is_tensor_annotation(annotation: ast.expr | None) -> bool:
    return isinstance(annotation, (ast.Name, ast.Attribute)) and last_name(annotation).endswith("Tensor")


def _size(function: SourceNode) -> int:
    return 1 if isinstance(function.node, ast.Lambda) else len(list(statements_in(function.node.body)))


def _may_follow(it: Interpreter, function: Function, call: Call) -> bool:
    """Whether the limits allow a call to be followed. A limit that loses something is recorded for the report."""
    if any(frame.function and frame.function.node is function.node for frame in it.frames):
        return False  # recursion: its body is being walked already
    visits = it.visits.get(function.node, 0)
    if it.deep and len(it.frames) > _DEEP_CALLS:
        it.project.limits.setdefault(f"calls more than {_DEEP_CALLS} deep were not followed", call.site)
    elif it.deep and visits and it.budget <= 0:
        it.project.limits.setdefault(f"repeated calls were not followed after {DEEP_BUDGET:,} statements", call.site)
    elif it.deep or (
        it.budget > 0
        and len(it.frames) <= _SHALLOW_CALLS
        and visits < 2  # a limit for each function, so that one helper cannot use up the budget
        and (function.scope.source is it.frames[0].scope.source or function.site.cached(_size) <= _HELPER_STATEMENTS)
    ):
        return True
    elif any(tensor.device and tensor.device.type != "some" for tensor in tensors_in(*call.values)):
        # The function gets a walk of its own, so all that is lost is what is known about these arguments.
        it.project.limits.setdefault("in code that no program calls, only nearby helpers were followed", call.site)
    return False


def _not_followed(it: Interpreter, call: Call, function: Function | None = None) -> Value:
    name = last_name(call.site.node)
    if function is not None:
        lose_track(it)
    modules.pass_on(it, call)
    if COLLECTIVE_WORDS.search(name):
        it.collectives.append(Collective(name, call.site, everyone=False))
    named = by_name(it, name.removeprefix("get_"), call.site)
    return modules.built(it, call, function) if named is UNKNOWN else named


def _initialise_base(it: Interpreter, module: Module, call: Call) -> None:
    bases = [base for base in lineage(it, module.cls) if isinstance(base, str)] if module.cls else []
    layer = next((base for base in bases if base.startswith("torch.nn.") and base != "torch.nn.Module"), None)
    if layer:
        modules.initialise(it, module, layer, call)


def _call_method(it: Interpreter, owner: Value, target: ast.Attribute, call: Call) -> Value:
    name = target.attr
    if isinstance(owner, (External, Namespace, Class)):
        callee = attribute(it, owner, name, target)
        if name == "__init__" and isinstance(owner, External) and call.args and isinstance(call.args[0], Module):
            _initialise_base(it, call.args[0], Call("", call.site, call.args[1:], call.kwargs, open=call.open))
            return NONE
        return invoke(it, callee, call)
    owner = owner.known_module or owner
    if isinstance(owner, Part) and name in (*MOVES, "add_module", "named_modules", "named_children", "get_submodule"):
        return _part_method(it, owner, name, call)
    if isinstance(owner, Built) and name in (*MOVES, "requires_grad_"):  # a tensor has these too
        modules.method(it, owner.candidate, name, call)
        if name == "requires_grad_":
            return modules.as_module(it, owner, call.site) or owner
    if isinstance(owner, Module) and owner.type == COMPILED and name not in ("state_dict", "load_state_dict", *MOVES):
        owner = owner.attributes["_orig_mod"]
    inherited = False
    if isinstance(owner, Object):
        if isinstance(owner, Super):
            callee = attribute(it, owner, name, target)
            if callee is not UNKNOWN:
                return invoke(it, callee, call)
            owner, inherited = owner.instance, True
        elif name in owner.attributes or (owner.cls and member(it, owner.cls, name) is not None):
            callee = attribute(it, owner, name, target)
            is_move = isinstance(owner, Module) and name in (*MOVES, "train", "eval")
            if not (is_move and isinstance(callee, Function) and not _may_follow(it, callee, call)):
                result = invoke(it, callee, call)
                is_layer = isinstance(callee, Unknown) and it.calling[-1:] == [owner]
                return _layer_output(call) if result is UNKNOWN and is_layer else result
    elif (
        name in _MODULE_ONLY_METHODS
        and (module := modules.as_module(it, owner, call.site))
        and (name != "load_state_dict" or "optim" not in last_name(target.value))
    ):
        owner = module
        refine(it, target.value, module)
    call.name, call.receiver = f".{name}", owner
    call.result = _library_method(it, owner, target, call, inherited)
    it.tell_call(call)
    return call.result


def _part_method(it: Interpreter, part: Part, name: str, call: Call) -> Value:
    if name in MOVES:
        modules.escape(it, [part.whole])  # it may hold whatever is still on the CPU
    elif name == "add_module" and isinstance(layer := call.get(1, "module"), Module):
        modules.insert(it, part, layer, call.site)
    return Sequence.of(part, keyed=True) if name.startswith("named") else part


def _layer_output(call: Call) -> Value:
    """A module calls something that it was given, most likely a layer: the result stays on the GPU that it got."""
    given = call.args[0] if call.args else None
    if isinstance(given, Tensor) and given.on_gpu:
        return given.but(dims=0, dtype=None, mark=None, evidence=PLACED)
    return UNKNOWN


def _library_method(it: Interpreter, owner: Value, target: ast.Attribute, call: Call, inherited: bool) -> Value:
    name = target.attr
    if isinstance(owner, Tensor):
        if name == "backward" and any(step.module.type in modules.ON_RANKS for step in owner.graph):
            it.collectives.append(Collective("the gradients' all_reduce in backward", call.site, everyone=True))
        return tensors.method(it, owner, name, call)
    if isinstance(owner, Module):
        if inherited and name == "__init__":
            _initialise_base(it, owner, call)
            return NONE
        if inherited and name == "forward":
            return modules.inherited_forward(it, owner, call) if owner.type else UNKNOWN
        result = modules.method(it, owner, name, call)
        if result is not None:
            return result
        if owner.type != EITHER and not inherited:
            attribute(it, owner, name, target)  # a wrapper does not have it
    elif isinstance(owner, Sequence):
        return containers.container_method(it, owner, name, call)
    elif isinstance(owner, Mapping):
        return containers.mapping_method(it, owner, name, call)
    elif isinstance(owner, Const):
        names_gpu = name == "format" and str(owner.value).startswith("cuda:") and len(call.values) == 1
        return numbered_gpu(it, call.values[0], call.site.node) if names_gpu else UNKNOWN
    elif isinstance(owner, Object) and not owner.cls:
        return _object_method(it, owner, name, call)
    elif name in MOVES:
        moved = tensors.move(it, Tensor(evidence=GUESS, varies=owner.varies), name, call)
        if moved.evidence > GUESS:
            return moved
    elif name in ("item", "mean", "sum", "detach", "numpy"):
        return unknown(owner.varies)
    if name in FRAMEWORK_COLLECTIVES or (name == "log" and constant(call.kwargs.get("sync_dist")) is True):
        everyone = not {"group", "rank_zero_only"} & call.kwargs.keys()
        it.collectives.append(Collective(name, call.site, everyone))
        modules.escape(it, call.values)
        return UNKNOWN
    return _not_followed(it, call)


def _object_method(it: Interpreter, owner: Object, name: str, call: Call) -> Value:
    if isinstance(owner, Pool) and name in ("map", "imap", "imap_unordered", "starmap", "apply", "apply_async"):
        return pooled(it, owner, call)
    if isinstance(owner, Scaler) and name == "scale":
        return call.get(0) or UNKNOWN
    if isinstance(owner, Generator) and name == "manual_seed":
        return owner
    if isinstance(owner, Checkpoint) and name in ("get", "pop"):
        return containers.checkpoint_part(owner, call.get(0) or UNKNOWN)
    if isinstance(owner, Checkpoint) and name in MOVES:
        return tensors.move(it, Tensor(evidence=GUESS), name, call)
    return UNKNOWN
