"""The tensors of the models in training, under names that no wrapper changes, and where this rank's shard lies."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from drygpu.machine import core
from drygpu.machine.compare import sketches
from drygpu.machine.nccl import pending
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import history
from drygpu.machine.observe.layouts import is_distributed
from drygpu.machine.optimizer_step import parameters_of
from drygpu.protocol.site import Site
from drygpu.protocol.training import Part, Region, Role

_WRAPPERS = frozenset(
    "module _orig_mod _fsdp_wrapped_module _checkpoint_wrapped_module _forward_module _original_module".split()
)


class Shard(NamedTuple):
    values: torch.Tensor  # on the host, over the program's own memory
    region: Region
    summand: tuple[int, ...] = ()  # this rank's place among those whose values have yet to be summed
    weight: float = 1.0  # in that sum


@dataclasses.dataclass(frozen=True)
class Tracked:
    """It keeps nothing of the program's alive."""

    name: str
    shape: tuple[int, ...]
    role: Role
    holder: Callable[[], Any]  # gives the tensor, which for FSDP 1 may be a flat one of several parameters
    owner: tuple[int, str] | None = None  # its module's id and its attribute
    made: Site | None = None
    flat: tuple[int, Region] | None = None  # where it begins in the holder, and what part of the whole that is
    piece: Region | None = None  # only this part is meant, as a tensor of its own

    def shard(self, *, gradient: bool = False) -> Shard | None:
        """Call under `reading`. None if this rank has none of it."""
        tensor = self.holder()
        if gradient and tensor is not None:
            tensor = tensor.grad if tensor.is_leaf else None
        if tensor is None or (shard := local(tensor)) is None:
            return None
        if self.flat:
            start, region = self.flat
            return Shard(shard.values.reshape(-1)[start : start + region.size[0]], region)
        if self.piece:
            return Shard(sketches.cut(shard.values, self.piece), whole(self.shape))
        return shard if shard.region.size == self.shape or is_distributed(tensor) else None

    def part(self, *, gradient: bool = False, scale: float = 1.0) -> Part | None:
        if (shard := self.shard(gradient=gradient)) is None:
            return None
        sketch = sketches.of(shard.values, shard.region, self.shape)
        if (factor := shard.weight / scale) != 1:
            sketch = [number * factor for number in sketch]
        return Part((shard.region, shard.summand), sketch)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    with pending.on_host(), torch._C._DisableAutocast():
        yield


def memory_of(values: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the host, which the caller must keep alive."""
    return memoryview((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def checksum(values: torch.Tensor) -> int:
    return zlib.crc32(memory_of(values))


def whole(shape: Sequence[int]) -> Region:
    return Region((0,) * len(shape), tuple(shape))


def local(tensor: torch.Tensor) -> Shard | None:
    if not is_distributed(tensor):
        values = on_host(tensor)
        return None if values is None else Shard(values, whole(values.shape))
    spec = tensor._spec
    if (values := on_host(tensor._local_tensor)) is None or spec.mesh.get_coordinate() is None:
        return None
    offset, summand, weight = _placed(tensor.shape, spec.mesh, spec.placements)
    return Shard(values, Region(offset, tuple(values.shape)), summand, weight)


@functools.lru_cache(maxsize=1024)
def _placed(shape: torch.Size, mesh: Any, placements: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...], float]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    partial = [axis for axis, each in enumerate(placements) if each.is_partial()]
    weight = 1.0
    for axis in partial:
        weight /= mesh.size(axis) if placements[axis].reduce_op == "avg" else 1
    return tuple(map(int, offset)), tuple(mesh.get_coordinate()[axis] for axis in partial), weight


def on_host(tensor: torch.Tensor) -> torch.Tensor | None:
    """None for a tensor that has no plain values now."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.elem
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or nn.parameter.is_lazy(tensor):
        return None
    if tensor.is_nested or tensor.is_quantized or not (tensor.is_cuda or tensor.is_cpu) or not tensor.numel():
        return None
    if tensor.layout != torch.strided:
        return tensor.cpu().to_dense()
    if not torch._C._has_storage(tensor) or not tensor.untyped_storage().nbytes():
        return None
    pending.need([tensor])
    return core.host_view(tensor) if tensor.is_cuda else tensor.data


def note_maker(caller: FrameType, result: None, subject: object, *arguments: Any, **named: Any) -> None:
    """An observer that gives a history to what has none otherwise, such as a copied module or a sampler."""
    made = history.of(subject, caller).made
    made += [] if made else filter(None, [history.user_site(caller)])


def given_to(stack: Stack) -> list[torch.Tensor]:
    """The program's own tensors in the call of a collective, where that call is made in Python."""
    return [each for each in stack.callers_variables() if isinstance(each, torch.Tensor)] if stack.from_python else []


def inventory(optimizers: Sequence[Any]) -> list[Tracked]:
    """The models that these optimizers train, their parameters that belong to no model, and then the other models."""
    held = {id(each): each for optimizer in optimizers for each in parameters_of(optimizer)}
    built = (each for each in history.outermost_modules() if {"_modules", "_buffers"} <= each.__dict__.keys())
    models = [list(_of_model(module, held)) for module in built]
    place = {key: number for number, key in enumerate(held)}
    trained = [model for model in models if any(each.role == "trained" for each in model)]
    # Optimizers list their parameters in the same order in both runs, while wrappers are built in only one.
    trained.sort(key=lambda model: min(place[id(each.holder())] for each in model if each.role == "trained"))
    found = [each for model in trained for each in model]
    known = {id(each.holder()) for each in found}
    for number, tensor in enumerate((each for key, each in held.items() if key not in known), 1):
        made = core.origin(tensor) if not is_distributed(tensor) else None
        line = made and Site(made.file, made.line)
        found.append(Tracked(f"parameter {number}", tuple(tensor.shape), "trained", weakref.ref(tensor), made=line))
    others = (each for model in models if not any(model is one for one in trained) for each in model)
    found += [dataclasses.replace(each, role="other") for each in others]
    return _distinct(found)


def _distinct(found: list[Tracked]) -> list[Tracked]:
    """Without the tensors that two models share, and with a number after a name that two models use."""
    seen: set[object] = set()
    uses: collections.Counter[str] = collections.Counter()
    kept = []
    for each in found:
        if (identity := (id(each.holder()), each.flat and each.owner)) not in seen:
            seen.add(identity)
            name = f"{each.name} (not trained)" if each.role == "other" else each.name
            uses[name] += 1
            kept.append(dataclasses.replace(each, name=name if uses[name] == 1 else f"{name} #{uses[name]}"))
    return kept


def _of_model(model: nn.Module, held: dict[int, Any]) -> Iterator[Tracked]:
    flattened = _flattened(model)
    for path, module in model.named_modules():
        prefix = "".join(f"{word}." for word in path.split(".") if word and word not in _WRAPPERS)
        made = history.made_at(module)
        for name, (shape, holder, flat) in flattened.get(id(module), {}).items():
            role: Role = "trained" if id(holder) in held else "frozen"
            yield Tracked(prefix + name, shape, role, weakref.ref(holder), (id(module), name), made, flat)
        for name, tensor in module._parameters.items():
            if tensor is not None and not getattr(tensor, "_fsdp_flattened", name == "_flat_param"):
                role, shape = "trained" if id(tensor) in held else "frozen", _shape(tensor)
                yield Tracked(prefix + name, shape, role, weakref.ref(tensor), (id(module), name), made)
        for name, tensor in module._buffers.items():
            if tensor is not None and name != "num_batches_tracked":  # batch statistics are switched off
                yield Tracked(prefix + name, _shape(tensor), "buffer", _buffer(module, name), (id(module), name), made)


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _buffer(module: nn.Module, name: str) -> Callable[[], Any]:
    """A buffer may be replaced at every step."""
    reference = weakref.ref(module)

    def current() -> Any:
        buffers = getattr(reference(), "_buffers", {})
        return buffers[name] if name in buffers else None  # noqa: SIM401, since a scripted module's has no `get`

    return current


class _Flattened(NamedTuple):
    """These fields of `Tracked`."""

    shape: tuple[int, ...]
    holder: torch.Tensor
    flat: tuple[int, Region]


def _flattened(model: nn.Module) -> dict[int, dict[str, _Flattened]]:
    """The parameters that FSDP 1 has joined into flat ones, by their module's id and their name."""
    found: dict[int, dict[str, _Flattened]] = collections.defaultdict(dict)
    for module in model.modules():
        if (flat := getattr(module.__dict__.get("_handle"), "flat_param", None)) is None:
            continue
        for number, (info, mine) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            region = Region((mine.intra_param_start_idx or 0,), (mine.numel_in_shard or 0,), flat=True)
            holder, start = (flat._params[number], 0) if flat._params else (flat, mine.offset_in_shard or 0)
            found[id(info.module)][info.param_name] = _Flattened(tuple(flat._shapes[number]), holder, (start, region))
    return found
