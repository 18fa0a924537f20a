"""nn.Module: building layers, moving a tree of them, wrapping it, and calling it."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import MAY_MOVE, MOVES
from drygpu.lint.flow import tensors
from drygpu.lint.flow.containers import LIST_METHODS, container_method, extended, items_of
from drygpu.lint.flow.definitions import Class, Function
from drygpu.lint.flow.devices import as_device, current_device, default_device, settle
from drygpu.lint.flow.events import Assignment, Call, Collective, Forward
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.joins import EITHER, join_all
from drygpu.lint.flow.names import COMPILED, NAMES_MODEL, member, set_attribute
from drygpu.lint.flow.objects import Parameters, StateDict
from drygpu.lint.flow.placed import (
    CPU,
    GUESS,
    PLACED,
    REPLICA,
    SURE,
    Built,
    Device,
    Module,
    Object,
    Origin,
    Part,
    Pass,
    Tensor,
    map_tensors,
    tensors_in,
    varies_in,
)
from drygpu.lint.flow.values import NONE, TRUE, UNKNOWN, Mapping, Row, Sequence, Value, constant, is_none, leaves
from drygpu.lint.source import SourceNode, last_name

DP = "torch.nn.DataParallel"
DDP = "torch.nn.DistributedDataParallel"
FSDP = "torch.distributed.fsdp.FullyShardedDataParallel"
APEX = "apex.parallel.DistributedDataParallel"
ON_RANKS = (DDP, FSDP, APEX)
WRAPPERS = (DP, *ON_RANKS)
PLAIN_WRAPPERS = (DP, DDP, APEX)  # unlike FSDP, they hide the model's attributes and put "module." before its keys
RECURRENT = ("torch.nn.RNN", "torch.nn.LSTM", "torch.nn.GRU")
CONTAINERS = [
    f"torch.nn.{name}" for name in ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")
]
_WEIGHTED = re.compile(
    r"torch\.nn\.(Lazy)?(Linear|Bilinear|Conv\w+|Embedding\w*|\w*BatchNorm\w*|(Layer|Group|RMS)Norm|PReLU"
    r"|(RNN|LSTM|GRU)(Cell)?|MultiheadAttention|Transformer\w*)$"
)
_LAYER_ALLOWANCE = 2000  # layers are still called this far past the budget: they cost little and show most faults
_RETURNING_SELF = ("requires_grad_", "apply", "share_memory", "double", "float", "half", "bfloat16")
_KEEPS_DEVICE = re.compile(r"_*(load_(checkpoint|state_dict|weights|pretrained\w*)|init_weights|freeze\w*)$")
_BUILDS_MODEL = re.compile(r"(build|create|make|get|load)_(\w+_)?(model|backbone|teacher|net|network|encoder)$")
_NAMES_NO_WEIGHTS = re.compile(r"(^|[_.])act|loss|pool|drop|config|name|_fn|func|transforms?\b", re.IGNORECASE)
_MOVE_OVERRIDES = ("to", "_apply", "cuda")


def new_module(it: Interpreter, site: SourceNode, cls: Class | None = None) -> Module:
    module = Module(site, cls=cls)
    module.state.update(device=default_device(it), moved=None, eval=None, cast=None)
    return module


def opaque_module(it: Interpreter, site: SourceNode, device: Device | None) -> Module:
    module = new_module(it, site)
    module.opaque = True
    module.state.update(device=device, moved=site if device and device.is_gpu else None)
    return module


def as_module(it: Interpreter, value: Value | None, site: SourceNode) -> Module | None:
    """The module behind a value that the program uses as a module, even if its construction was not seen."""
    if value and value.known_module:
        return value.known_module
    if isinstance(value, Built):
        value.known_module = value.candidate
        return value.known_module
    if isinstance(value, Tensor) and value.evidence < SURE and not value.dims:
        moved = value.placed_at if value.comes_from("move") else None
        value.known_module = opaque_module(it, moved or site, value.device if moved else None)
        return value.known_module
    if value is UNKNOWN or isinstance(value, Part):
        return opaque_module(it, site, None)
    return value if isinstance(value, Module) else None


def built(it: Interpreter, call: Call, builder: Function | None = None) -> Value:
    """The result of a call whose value is not known. In a constructor, or from a builder, it may be a module."""
    is_builder = it.is_constructing or _BUILDS_MODEL.search(last_name(call.site.node))
    if not is_builder or any(site.mentions(MAY_MOVE) for site in (call.site, builder and builder.site) if site):
        return UNKNOWN
    name = ast.unparse(getattr(call.site.node, "func", call.site.node))
    if _NAMES_NO_WEIGHTS.search(re.split(r"[(\[]", name)[0]):
        return UNKNOWN
    result = Built(opaque_module(it, call.site, None))
    result.candidate.built = True
    result.known_module = result.candidate if NAMES_MODEL.search(name) else None
    return result


def insert(it: Interpreter, owner: Value, layer: Module, site: SourceNode) -> None:
    """Add a layer to a model, under a name that is not known."""
    model = owner.whole if isinstance(owner, Part) else as_module(it, owner, site)
    while model and (model.type == EITHER or model.type in WRAPPERS) and model.children():
        model = model.children()[0]
    if model:
        it.store(model.attributes, f"added{len(model.attributes)}", layer)
        it.tell("assignment", Assignment(site, model, "", layer, None))


def initialise(it: Interpreter, module: Module, type: str, call: Call) -> Module:
    """Run the `__init__` of one of PyTorch's own module classes."""
    module.type, module.made = type, call
    if type in WRAPPERS:
        return _wrap(it, module, call)
    if type in CONTAINERS:
        contents = call.args[0] if len(call.args) == 1 and not isinstance(call.args[0], Module) else None
        if isinstance(contents, Mapping):
            module.attributes.update({key: value for key, value in contents.entries.items() if isinstance(key, str)})
            row = Row(tuple(contents.entries.values()), ... not in contents.entries)
        elif contents is not None:
            row = items_of(it, contents)
        else:
            row = Row(tuple(call.args), not call.open)
        module.state["row"] = row
        return module
    module.weighted = bool(_WEIGHTED.match(type)) and all(
        constant(call.kwargs.get(switch, TRUE)) is True for switch in ("affine", "elementwise_affine")
    )
    for number, value in enumerate(call.values):
        if isinstance(value, Module):
            module.attributes[f"part{number}"] = value
        elif isinstance(value, Tensor) and type.endswith("Loss"):
            module.attributes["weight"] = value.but(role="buffer")
    if not is_none(call.kwargs.get("device")) or call.open:
        node = call.node_of(None, "device")
        device = as_device(it, call.kwargs.get("device"), node)
        module.state["device"] = device and settle(it, device, call.site, module, node)
    if "dtype" in call.kwargs or call.open:
        module.state["cast"] = UNKNOWN
    return module


def relocate(it: Interpreter, module: Module, device: Device | None, site: SourceNode | None) -> None:
    """What `.to()` does: it reaches registered modules, parameters and buffers, and nothing else."""
    for part in module.tree():
        it.store(part.state, "device", device)
        if site:
            it.store(part.state, "moved", site)
        row = part.state.get("row")
        if row and any(isinstance(item, Tensor) for item in row.items):  # a ParameterList
            items = tuple(Tensor(device, 1, Origin("layer", part.site), role="parameter") for _ in row.items)
            it.store(part.state, "row", Row(items, row.exact))
        overrides_move = part.cls is not None and any(name in part.cls.members for name in _MOVE_OVERRIDES)
        for name, value in tuple(part.attributes.items()):
            if isinstance(value, Tensor) and value.role:
                origin = Origin("weight", part.site, part)
                it.store(part.attributes, name, value.but(device=device, role=value.role, origin=origin))
            elif overrides_move and not isinstance(value, Module):
                it.store(part.attributes, name, UNKNOWN)


def place(it: Interpreter, call: Call) -> Value:
    """`drygpu.place`, which also reaches what `.to()` misses."""
    module, node = call.get(0, "obj"), call.node_of(1, "device")
    if not isinstance(module, Module):
        escape(it, call.values)
        return UNKNOWN
    device = as_device(it, call.get(1, "device"), node)
    relocate(it, module, device and settle(it, device, call.site, module, node), call.site)
    for part in module.tree():
        for name, value in tuple(part.attributes.items()):
            if isinstance(value, (Tensor, Sequence, Mapping)):
                it.store(part.attributes, name, UNKNOWN)
    return module


def escape(it: Interpreter, values: list[Value]) -> None:
    """Forget the device, mode and dtype of the modules among values that are passed to code that is not followed."""
    for value in values:
        if isinstance(value, Tensor):
            value.varies = None  # it may be reduced in place
        elif isinstance(value, Object) and not isinstance(value, Module):
            it.store(value.state, "escaped", TRUE)
        for leaf in leaves(value, 1):
            module = leaf.candidate if isinstance(leaf, Built) else leaf.known_module or leaf
            if isinstance(module, Module) and not it.calling and module is not it.receiver:
                for part in module.tree():
                    part.built = False
                    if part.device == CPU:
                        relocate(it, part, None, None)
                    it.store(part.state, "eval", UNKNOWN)
                    it.store(part.state, "cast", UNKNOWN)


def pass_on(it: Interpreter, call: Call) -> None:
    """A call is not followed. One that loads, initialises or freezes weights is taken to leave them where they are."""
    if not _KEEPS_DEVICE.match(last_name(call.site.node)) or call.site.mentions(MAY_MOVE):
        escape(it, call.values)


def method(it: Interpreter, module: Module, name: str, call: Call) -> Value | None:
    """One of nn.Module's own methods, or None if `name` is not one."""
    if name in (*MOVES, "to_empty", "type"):
        moves, device, written = tensors.destination(it, name, call)
        if call.get(0, "device") is NONE and not moves:
            for part in module.tree():
                it.store(part.state, "moved to None", call.site)
        if moves:
            relocate(it, module, device and settle(it, device, call.site, module, written), call.site)
        if device is None or len(call.values) > 1:
            _cast(it, module, tensors.cast_in(call), call.site)
        return module
    if name in ("eval", "train"):
        training = name == "train" and constant(call.get(0, "mode") or TRUE)
        for part in module.tree():
            it.store(part.state, "eval", UNKNOWN if training is None else None if training else call.site)
        return module
    if name in _RETURNING_SELF:
        if name == "requires_grad_":
            for part in module.tree():
                part.frozen = True
        elif name not in ("apply", "share_memory"):
            _cast(it, module, "float16" if name == "half" else None, call.site)
        return module
    if name in ("register_buffer", "register_parameter", "add_module", "register_module"):
        key, value = constant(call.get(0, "name")), call.get(1, "tensor", "param", "module") or UNKNOWN
        if name == "register_buffer":
            value = (value if isinstance(value, Tensor) else Tensor(evidence=GUESS)).but(role="buffer")
        set_attribute(it, module, key or f"added{len(module.attributes)}", value, call.site)
        if not key and "row" in module.state:
            it.store(module.state, "row", extended(module.state["row"], Row((value,), False)))
        return NONE
    if name in ("parameters", "named_parameters"):
        return Parameters(call.site, module=module, named=name != "parameters")
    if name in ("children", "modules", "named_children", "named_modules"):
        parts = module.tree() if name.endswith("modules") else module.children()
        child = Part(module) if module.opaque else join_all(parts)
        return Sequence.of(child, keyed=name.startswith("named"))
    if name == "set_submodule" and isinstance(added := call.get(1, "module"), Module):
        insert(it, module, added, call.site)
        return NONE
    if name == "get_submodule":
        return Part(module)
    if name == "state_dict":
        if module.type == FSDP and not call.site.source.mentions("LOCAL_STATE|SHARDED_STATE"):
            it.collectives.append(Collective("FSDP's state_dict", call.site, everyone=True))
        return StateDict(call.site, module=module, device=module.device)
    if name == "forward" or (module.built and call.args and isinstance(call.args[0], Tensor)):
        return forward(it, module, call)
    if "row" in module.state and module.type != EITHER and name in LIST_METHODS:
        result = container_method(it, module, name, call)
        for added in call.args:
            if isinstance(added, Module):
                it.tell("assignment", Assignment(call.site, module, "", added, None))
        return result
    return NONE if name in ("load_state_dict", "zero_grad", "flatten_parameters", "no_sync") else None


def forward(it: Interpreter, module: Module, call: Call) -> Value:
    it.budget -= 1
    if it.budget < -_LAYER_ALLOWANCE:
        it.project.limits.setdefault("the budget was spent, and further calls of layers were not followed", call.site)
        return UNKNOWN
    if module in it.calling:
        return UNKNOWN
    outermost = not it.calling
    it.tell("forward", Forward(module, call, outermost))
    is_synchronised = module.type == "torch.nn.SyncBatchNorm" or module.noted("synchronised")
    has_own_group = module.made is not None and "process_group" in module.made.kwargs
    if module.noted("sharded") or (is_synchronised and module.state["eval"] is None and not has_own_group):
        name = "SyncBatchNorm's all_gather" if is_synchronised else "the all_gather of the sharded weights"
        it.collectives.append(Collective(name, call.site, everyone=True))
    it.calling.append(module)
    result = _run(it, module, call)
    it.calling.pop()
    if it.world.grad is TRUE and it.deep and (outermost or module.type in RECURRENT):
        step = {Pass(module, call.site, outermost, module.noted("eval"))}
        result = map_tensors(result, lambda tensor: tensor.but(graph=tensor.graph | step))
    return result


def layer(it: Interpreter, module: Module, call: Call) -> Value:
    """Call a module whose `forward` is not followed."""
    inputs = tensors_in(*call.values)
    if module.type.endswith("Loss") and "CTC" not in module.type:
        weights = [held for held in module.attributes.values() if isinstance(held, Tensor)]
        gpu = next((tensor for tensor in inputs if tensor.on_gpu), None)
        if gpu and gpu.device and any(held.device and held.device.differs_from(gpu.device) for held in weights):
            it.mismatch(call.site, module, gpu)
        return tensors.operate(it, "mse_loss", call, call.args)
    graph = frozenset().union(*(tensor.graph for tensor in inputs))
    varies = varies_in(inputs)
    if not (module.weighted or module.opaque or module.cls):
        keeps_device = module.type.startswith("torch.nn.") and inputs
        return tensors.meet(it, inputs[:1], call.site).but(dims=1) if keeps_device else UNKNOWN
    device = module.device
    if module.weighted and device:
        for held in tensors_in(*module.attributes.values()):
            if held.role and held.device == CPU and device.is_gpu:
                it.mismatch(call.site, held, module)
        own = device
        for tensor in inputs if module.type.startswith("torch.nn.") else inputs[:1]:
            if tensor.device and tensor.device.differs_from(own):
                forgotten = not own.is_gpu
                stray, other = (module, tensor) if forgotten else (tensor, module)
                it.mismatch(call.site, stray, other)
                device = tensor.device if forgotten else own if tensor.device == CPU else None
    elif not (module.on_gpu and module.noted("moved")):
        device = None
    result = Tensor(device, 0, Origin("layer", call.site), graph=graph, varies=varies, evidence=PLACED, site=call.site)
    if module.weighted and module.type.startswith("torch.nn."):
        result.dims = 1 if not inputs or "Bag" in module.type else max(inputs[0].dims, 1)
        keeps_layout = module.type in ("torch.nn.Linear", "torch.nn.Embedding")
        if inputs and keeps_layout and (inputs[0].marked("ragged") or inputs[0].marked("scattered")):
            result.mark = inputs[0].mark
        if module.type in RECURRENT or module.type.endswith(("LSTMCell", "MultiheadAttention")):
            return Sequence((result.but(evidence=SURE), result))
        result.evidence = SURE
    return result


def _run(it: Interpreter, module: Module, call: Call) -> Value:
    if module.cls and not module.opaque:
        own = member(it, module.cls, "forward")
        if isinstance(own, Function):
            return _own_forward(it, module, own, call)
    return inherited_forward(it, module, call)


def inherited_forward(it: Interpreter, module: Module, call: Call) -> Value:
    if module.type in WRAPPERS and module.inner:
        return _through_wrapper(it, module, module.inner, call)
    if module.type in (EITHER, COMPILED):
        choices = list(module.state["row"].items) if module.type == EITHER else module.children()
        if it.path:
            choices = [choice for choice in choices if it.can_follow(choice.site)]
        return join_all(forward(it, choice, call) for choice in choices)
    if module.type == "torch.nn.Sequential":
        value = call.args[0] if call.args else UNKNOWN
        for step in module.state["row"].items:
            known = isinstance(step, Module)
            value = it.call(step, Call("", call.site, [value])) if known else _unknown_output(value, module, call)
        return value if module.state["row"].exact else _unknown_output(value, module, call)
    return layer(it, module, call)


def _unknown_output(value: Value, module: Module, call: Call) -> Value:
    """What comes out of layers that are not known."""
    device = module.device if module.on_gpu else None
    graph = value.graph if isinstance(value, Tensor) else frozenset()
    return Tensor(device, 0, Origin("layer", call.site), graph=graph, varies=value.varies, evidence=PLACED)


def _own_forward(it: Interpreter, module: Module, own: Function, call: Call) -> Value:
    device = module.device
    if device and (device.is_gpu or it.world.uses_gpu) and not it.alone:
        it.project.exercised.update(cls.site.whole_line for cls in (module.cls, own.owner) if cls)
    if module.on_gpu and call.args and call.args[0] is UNKNOWN:
        call = Call(call.name, call.site, [Tensor(device, evidence=GUESS), *call.args[1:]], call.kwargs, open=call.open)
    result = it.call(own.bound(module), call)
    return _unknown_output(result, module, call) if result is UNKNOWN else result


def _through_wrapper(it: Interpreter, wrapper: Module, inner: Module, call: Call) -> Value:
    scatters = wrapper.type == DP or wrapper.scatters
    device = REPLICA if wrapper.type == DP else wrapper.first_device or inner.device

    def scattered(value: Value) -> Value:
        if not scatters:
            return value
        origin, mark = Origin("layer", call.site), ("scattered", call.site)
        return map_tensors(value, lambda tensor: tensor.but(device=device, origin=origin, mark=mark))

    arguments = [scattered(value) for value in call.args]
    call = Call("", call.site, arguments, {key: scattered(value) for key, value in call.kwargs.items()}, open=call.open)
    if wrapper.type != DP:
        broadcasts = constant(wrapper.made.kwargs.get("broadcast_buffers", TRUE)) is True
        if wrapper.type == FSDP or (broadcasts and any("BatchNorm" in part.type for part in inner.tree())):
            name = "FSDP's forward" if wrapper.type == FSDP else "DDP's broadcast of buffers"
            it.collectives.append(Collective(name, call.site, everyone=True))
        return forward(it, inner, call)

    def replica() -> Value:
        relocate(it, inner, REPLICA, None)
        return forward(it, inner, call)

    result = it.attempt(replica).result  # whatever a replica changes is lost with it
    it.tell("gather", result, call.site)
    home = wrapper.device if wrapper.on_gpu else None

    def gathered(tensor: Tensor) -> Tensor:
        if tensor.marked("scalar"):
            return tensor.but(device=home, mark=("gathered", call.site))
        return tensor.but(device=home, mark=("gathered outputs", call.site) if tensor.evidence < SURE else None)

    return map_tensors(result, gathered)


def _wrap(it: Interpreter, wrapper: Module, call: Call) -> Module:
    inner = as_module(it, call.get(0, "module"), call.site) or opaque_module(it, call.site, None)
    wrapper.attributes["module"] = inner
    ids = call.get(1, "device_ids") if wrapper.type in (DP, DDP) else None
    first: Device | None = Device("cuda", 0) if is_none(ids) and wrapper.type == DP else None
    if isinstance(ids, Sequence) and ids.row.exact and ids.row.items:
        first = as_device(it, ids.row.items[0], call.node_of(1, "device_ids"))
    wrapper.state.update(device=inner.device, moved=inner.noted("moved"))
    wrapper.first_device, wrapper.scatters = first, not is_none(ids) or wrapper.type == FSDP
    if wrapper.type == FSDP:
        device = as_device(it, call.kwargs.get("device_id"), call.node_of(None, "device_id"))
        relocate(it, wrapper, current_device(it) if device and device.index == "current" else device, call.site)
    for part in wrapper.tree() if wrapper.type in (DDP, APEX) else ():
        part.ddp = wrapper
    if wrapper.type != DP:
        it.remember(wrapped_for_ranks=call.site)
        everyone = is_none(call.kwargs.get("process_group")) and not call.open
        it.collectives.append(Collective(f"{wrapper.name}()", call.site, everyone))
    it.tell("wrap", wrapper, inner)
    return wrapper


def _cast(it: Interpreter, module: Module, dtype: str | None, site: SourceNode) -> None:
    for part in module.tree():
        it.store(part.state, "cast", site if dtype == "float16" else UNKNOWN)
