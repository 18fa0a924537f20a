"""Calls of functions and classes from outside the project."""

from __future__ import annotations

import ast
import re
import sys

from drygpu.idioms import CHECKPOINT_COLLECTIVES
from drygpu.lint.flow import containers, distributed, modules, tensors
from drygpu.lint.flow.definitions import Class, External, Function, external
from drygpu.lint.flow.devices import CURRENT, as_device, current_device, default_device, lose_track, settle
from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.joins import EITHER
from drygpu.lint.flow.names import COMPILED, attribute, lineage, member, set_attribute
from drygpu.lint.flow.objects import (
    Checkpoint,
    Context,
    Dataset,
    DistributedSampler,
    Generator,
    Loader,
    Optimizer,
    Parameters,
    Partial,
    Scaler,
    Super,
)
from drygpu.lint.flow.placed import (
    CPU,
    PLACED,
    SURE,
    Built,
    Device,
    Module,
    Object,
    Part,
    Tensor,
    tensors_in,
    varies_in,
)
from drygpu.lint.flow.values import (
    FALSE,
    NONE,
    SEVERAL,
    TRUE,
    UNKNOWN,
    Assumed,
    Const,
    Mapping,
    Rank,
    Sequence,
    Value,
    constant,
    is_none,
    leaves,
    unknown,
)
from drygpu.lint.source import last_name

LOADER = "torch.utils.data.DataLoader"
# The packages that neither move a module nor choose a GPU.
_NEVER_MOVE = frozenset({"numpy", "tqdm", "matplotlib", "sklearn", "scipy", "pandas", *sys.stdlib_module_names})
_MODEL_FACTORY = re.compile(r"torchvision\.models\.(\w+\.)?(?!get_|list_|create_)[a-z]\w+$|timm\.create_model$")
_PRETRAINED = re.compile(r"transformers\.\w*(Model|For[A-Z])\w*\.from_(pretrained|config)$")
_MODULE_TENSORS = ("torch.nn.Parameter", "torch.nn.Buffer")
_TORCH_FUNCTIONS = ("torch", "torch.cuda", "torch.nn.functional", "torch.nn.utils.rnn", "torch.fft", "torch.linalg")


def call_external(it: Interpreter, name: str, call: Call) -> Value:
    call.name = name
    package, _, last = name.rpartition(".")
    if name in modules.WRAPPERS or (package == "torch.nn" and last[0].isupper() and name not in _MODULE_TENSORS):
        call.result = modules.initialise(it, modules.new_module(it, call.site), name, call)
    elif name.startswith("torch."):
        call.result = _torch(it, package, last, call)
    elif not package or last in ("tqdm", "OrderedDict", "cycle", "islice"):
        call.result = containers.builtin(it, last, call) or _builtin(it, last, call)
    else:
        call.result = _other_package(it, name, call)
    it.tell_call(call)
    return call.result


def _torch(it: Interpreter, package: str, name: str, call: Call) -> Value:
    if call.name in _MODULE_TENSORS:
        data = call.get(0, "data")
        held = data if isinstance(data, Tensor) else Tensor()
        return held.but(role=name.lower(), evidence=SURE, graph=frozenset(), site=call.site, mark=None)
    if package == "torch.distributed":
        return distributed.function(it, name, call)
    if name == "fully_shard" and (sharded := modules.as_module(it, call.get(0, "module"), call.site)):
        modules.relocate(it, sharded, current_device(it), call.site)
        it.store(sharded.state, "sharded", call.site if "mesh" not in call.kwargs else None)
        return sharded
    if call.name.removeprefix("torch.distributed.") in CHECKPOINT_COLLECTIVES:
        everyone = not (call.open or {"process_group", "group", "no_dist"} & call.kwargs.keys())
        it.collectives.append(Collective(name, call.site, everyone))
        return UNKNOWN
    if package == "torch.optim" and name[0].isupper():
        optimizer = Optimizer(call.site, call, _modules_trained_by(call.get(0, "params")))
        it.tell("optimizer", optimizer)
        return optimizer
    if package == "torch.utils.data" and name[0].isupper():
        return _data_utility(it, name, call)
    special = _machine(it, package, name, call)
    if special is not None:
        return special
    if package in _TORCH_FUNCTIONS and (package != "torch.cuda" or name.endswith("Tensor")):
        return tensors.function(it, call.name.removeprefix("torch."), call)
    if name == "convert_sync_batchnorm" and isinstance(converted := call.get(0, "module"), Module):
        for part in converted.tree():
            if "BatchNorm" in part.type and len(call.values) == 1:
                it.store(part.state, "synchronised", call.site)
        return converted
    if name in ("weight_norm", "spectral_norm", "Variable"):
        return call.get(0, "module") or UNKNOWN
    if name in ("Process", "Pool"):
        return distributed.process(it, call)
    if package.startswith("torch.distributions") and (parameters := tensors_in(*call.values)):
        return tensors.meet(it, parameters, call.site).but(evidence=PLACED)  # it stands for its parameters
    if package.startswith("torch.distributions") and {type(constant(each)) for each in call.values} <= {int, float}:
        # It has no origin, so it is never blamed: a program may move the parameters afterwards.
        return Tensor(default_device(it), evidence=PLACED, site=call.site) if call.values else UNKNOWN
    if call.name == "torch.autograd.grad" and (given := call.get(2, "grad_outputs")):
        for pair in zip(tensors_in(*call.args[:1]), tensors_in(given), strict=False):
            tensors.meet(it, list(pair), call.site)
    if name in ("spawn", "start_processes") and package.startswith("torch.multiprocessing"):
        return distributed.spawn(it, call)
    if not package.startswith(("torch.nn.utils", "torch.nn.init")):
        modules.escape(it, call.values)
    return modules.built(it, call) if call.name == "torch.hub.load" else UNKNOWN


def _machine(it: Interpreter, package: str, name: str, call: Call) -> Value | None:
    """The functions that ask about the machine, or set it up."""
    first, node = call.get(0, "device", "type"), call.node_of(0, "device", "type")
    if name in ("no_grad", "inference_mode", "enable_grad", "set_grad_enabled"):
        switch = constant(call.get(0, "mode") or TRUE)
        enabled = switch if name.endswith(("enabled", "enable_grad")) else False if switch is True else None
        grad = TRUE if enabled is True else FALSE if enabled is False else UNKNOWN
        if name == "set_grad_enabled":
            it.remember(grad=UNKNOWN)  # it takes effect without `with` too
        return Context(call.site, "grad", grad)
    if name == "autocast":
        off = constant(call.kwargs.get("enabled")) is False or "cpu" in (constant(call.get(0, "device_type")), package)
        return Context(call.site, "autocast", FALSE if off else call.site)
    if name == "GradScaler":
        return Scaler(call.site) if constant(call.kwargs.get("enabled", TRUE)) is True else UNKNOWN
    if package in ("torch.cuda", "torch.accelerator"):
        if name in ("is_available", "device_count"):
            return Assumed(True) if name == "is_available" else SEVERAL
        if name == "current_device":
            return settle(it, CURRENT, call.site, UNKNOWN, None)
        if name in ("set_device", "set_device_index", "device"):
            device = as_device(it, first, node)
            chosen = Device("cuda", device.index) if device and device is not CURRENT else current_device(it)
            if name == "device":
                return Context(call.site, "current_device", chosen if device else None)
            it.remember(current_device=chosen if device else None)
            it.tell("set_device", chosen, call.site)
            return NONE
    if package != "torch":
        return None
    if name == "device":
        number = call.get(1, "index")
        if not is_none(number) and constant(first) != "cpu":
            device = as_device(it, number, call.node_of(1, "index"))
            return Device("cuda", device.index if device else None)
        return as_device(it, first, node) or UNKNOWN
    if name in ("set_default_device", "set_default_tensor_type"):
        legacy = first.name if isinstance(first, External) else constant(first, "")
        device = CURRENT if "cuda." in str(legacy) else as_device(it, first, node, sure=name == "set_default_device")
        it.remember(default_device=device, default_device_set=call.site)
        return NONE
    if name in ("set_default_dtype", "use_deterministic_algorithms"):
        it.remember(**{name.removeprefix("set_"): call})
        return NONE
    if name == "manual_seed":
        it.remember(seeded_by_rank=bool(call.args and call.args[0].varies))
        return UNKNOWN
    if name == "Generator":
        return Generator(call.site, device=CPU if first is None else as_device(it, first, node))
    if name == "save":
        it.remember(saved=UNKNOWN if it.world.saved else call.get(0, "obj") or UNKNOWN)
        return NONE
    if name == "load":
        target = call.get(1, "map_location")
        onto = as_device(it, target, call.node_of(1, "map_location"), sure=False)
        per_rank = bool(call.args and call.args[0].varies)
        saved = it.world.saved
        loaded = Checkpoint(call.site, saved=saved, mapped=target is not None, onto=onto, per_rank=per_rank)
        return containers.restored(loaded)
    if name == "compile":
        return _compiled(it, first, call) if isinstance(first, Module) else first or UNKNOWN
    if name == "is_tensor":
        return _isinstance(it, first or UNKNOWN, external("torch.Tensor"))
    return None


def _compiled(it: Interpreter, original: Module, call: Call) -> Value:
    wrapper = modules.new_module(it, call.site)
    wrapper.type, wrapper.attributes["_orig_mod"] = COMPILED, original
    wrapper.state.update(device=original.device, moved=original.noted("moved"))
    return wrapper


def _modules_trained_by(parameters: Value | None) -> frozenset[Module]:
    owners = [leaf.module for leaf in leaves(parameters or UNKNOWN) if isinstance(leaf, Parameters)]
    return frozenset(part for owner in owners for part in owner.tree())


def _data_utility(it: Interpreter, name: str, call: Call) -> Value:
    if name == "TensorDataset":
        parts = (part.but(dims=max(part.dims - 1, 0)) if isinstance(part, Tensor) else UNKNOWN for part in call.args)
        return Dataset(call.site, sample=UNKNOWN if call.open else Sequence(tuple(parts)))
    if name == "Subset":
        return Dataset(call.site, sample=_sample(it, call.get(0, "dataset"), call))
    if name != "DataLoader":
        modules.escape(it, call.values)
        if name == "DistributedSampler":
            return DistributedSampler(call.site, shuffles=constant(call.get(3, "shuffle") or TRUE) is True)
        return Object(call.site, type=call.name)
    dataset, sampler, collate = call.get(0, "dataset"), call.get(3, "sampler"), call.kwargs.get("collate_fn")
    sample = _sample(it, dataset, call)
    if not is_none(collate):
        sample = it.call(collate or UNKNOWN, Call("", call.site, [Sequence.of(sample)]))
    loader = Loader(call.site, call, sample)
    loader.attributes.update(dataset=dataset or UNKNOWN, sampler=UNKNOWN if is_none(sampler) else sampler)
    return loader


def _sample(it: Interpreter, dataset: Value | None, call: Call) -> Value:
    if isinstance(dataset, (Sequence, Tensor)):
        sample = containers.element(containers.items_of(it, dataset))
        parts = sample.row.items if isinstance(sample, Sequence) and sample.row.exact else ()
        labelled = (Tensor(CPU) if type(constant(part)) in (int, float) else part for part in parts)
        return Sequence(tuple(labelled)) if parts else sample
    if isinstance(dataset, Dataset):
        return dataset.sample
    get = member(it, dataset.cls, "__getitem__") if isinstance(dataset, Object) and dataset.cls else None
    if dataset and isinstance(get, Function):
        sample = it.call(get.bound(dataset), Call("", call.site, [UNKNOWN]))
        return sample if isinstance(sample, (Sequence, Mapping, Tensor)) else UNKNOWN
    return Tensor(evidence=PLACED) if dataset is UNKNOWN else UNKNOWN


def _other_package(it: Interpreter, name: str, call: Call) -> Value:
    if name in ("os.getenv", "os.environ.get"):
        return distributed.environment_variable(call.get(0, "key"), call.site)
    if name == "os.path.join":
        return unknown(varies_in(call.args))
    if name in ("multiprocessing.Process", "multiprocessing.Pool"):
        return distributed.process(it, call)
    if name in ("drygpu.place", "drygpu.placement.place"):
        return modules.place(it, call)
    if name == "typing.cast":
        return call.get(1) or UNKNOWN
    if name in ("copy.deepcopy", "copy.copy") and isinstance(original := call.get(0), Module):
        twin = modules.opaque_module(it, call.site, original.device)
        twin.weighted = original.has_weights() and not original.inner
        return twin
    if name == "functools.partial" and isinstance(call.get(0), (Function, External)):
        return Partial(call.site, call=call)
    if _MODEL_FACTORY.match(name) or _PRETRAINED.match(name):
        placed = call.open or any(re.search("device|load_in|quantization|tp_plan", key) for key in call.kwargs)
        model = modules.opaque_module(it, call.site, None if placed else default_device(it))
        model.weighted, model.state["cast"] = True, UNKNOWN
        return model
    if name.startswith("torchvision.datasets.") and name.rpartition(".")[2][0].isupper():
        sample = Sequence((Tensor(CPU, 1), Tensor(CPU)))
        return Dataset(call.site, sample, same_everywhere=not varies_in(call.values))
    if name.startswith("numpy.") and name.rpartition(".")[2] in ("mean", "sum", "average"):
        return unknown(containers.element(containers.items_of(it, call.get(0) or UNKNOWN)).varies)
    if name == "functools.reduce" and call.get(0) is external("getattr"):
        return _part_of(call.get(2))
    if name.partition(".")[0] in _NEVER_MOVE:
        return UNKNOWN
    lose_track(it)
    modules.pass_on(it, call)
    return modules.built(it, call)


def _part_of(owner: Value | None) -> Value:
    return Part(owner) if isinstance(owner, Module) else owner if isinstance(owner, Part) else UNKNOWN


def _builtin(it: Interpreter, name: str, call: Call) -> Value:
    first, second = call.get(0) or UNKNOWN, call.get(1) or UNKNOWN
    if name in ("int", "str") and (isinstance(first, Rank) or first is SEVERAL):
        return first
    if name in ("int", "float", "bool", "abs", "round", "min", "max"):
        if name == "int" and type(constant(first)) is int:
            return first
        return unknown(varies_in(call.args))
    if name == "divmod" and isinstance(first, Rank):
        return Sequence((unknown("rank"), Rank("local")))
    if name == "filter" and isinstance(second, Parameters):
        return second
    if name == "range":
        size = call.node_of(0)
        sides = (size.left, size.right) if isinstance(size, ast.BinOp) else ()
        grows = any(last_name(side).endswith("rank") for side in sides)
        uneven = grows and len(call.args) == 1 and first.varies == "rank"
        return Sequence.of(containers.UNEVEN if uneven else UNKNOWN)
    if name == "super" and it.frame.function and it.frame.function.owner:
        instance = next(iter(it.frame.scope.names.values()), UNKNOWN)
        return Super(call.site, instance=instance, after=it.frame.function.owner)
    if name == "isinstance":
        return _isinstance(it, first, second)
    if name in ("hasattr", "getattr") and isinstance(first, Module) and constant(second) == "module":
        while first.type == COMPILED:
            first = first.children()[0]
        if name == "getattr":
            return first.inner or (UNKNOWN if first.opaque else call.get(2) or UNKNOWN)
        return TRUE if first.inner else UNKNOWN if first.opaque else FALSE
    if name == "getattr" and isinstance(first, Object) and constant(second) in first.attributes:
        return attribute(it, first, constant(second), call.site.node)
    if name == "getattr" and not isinstance(second, Const):
        return _part_of(first)
    layer = call.get(2) if name == "setattr" else None
    is_unnamed = isinstance(first, (Part, Tensor)) or (isinstance(first, Module) and not isinstance(second, Const))
    if isinstance(layer, Module) and is_unnamed:
        modules.insert(it, first, layer, call.site)
    elif name == "setattr" and isinstance(first, Object) and len(call.args) == 3:
        if isinstance(second, Const):
            set_attribute(it, first, second.value, call.args[2], call.site)
        elif isinstance(call.args[2], (Module, Built)):
            it.store(first.attributes, f"added{len(first.attributes)}", call.args[2])
        else:  # any attribute may have been replaced
            for key, value in tuple(first.attributes.items()):
                if not isinstance(value, Module):
                    it.store(first.attributes, key, UNKNOWN)
    return UNKNOWN


def _isinstance(it: Interpreter, value: Value, classes: Value) -> Value:
    options = list(leaves(classes))
    names = [option.name if isinstance(option, External) else option for option in options]
    if isinstance(value, Tensor) and "torch.Tensor" in names:
        return TRUE if value.evidence == SURE else UNKNOWN
    if isinstance(value, (Sequence, Mapping)) and names == ["torch.Tensor"]:
        return FALSE
    if isinstance(value, Tensor) and names == ["numpy.ndarray"]:
        return FALSE
    if isinstance(value, Tensor) and value.evidence == SURE and set(names) <= {"list", "tuple", "dict", "int", "float"}:
        return FALSE
    if isinstance(value, Module) and not value.opaque and value.type != EITHER:
        own = [value.type, "torch.nn.Module", *(lineage(it, value.cls) if value.cls else ())]
        if any(name in own for name in names):
            return TRUE
        if all(name in modules.WRAPPERS or isinstance(name, Class) for name in names):
            return FALSE
    return UNKNOWN
