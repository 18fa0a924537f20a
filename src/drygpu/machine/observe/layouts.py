"""How FSDP, tensor parallelism and pipelines have dealt a parameter out to the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from drygpu.machine import core, patch
from drygpu.machine.nccl import mirror
from drygpu.machine.nccl.collectives import Plan
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol.observations import Spread
from drygpu.protocol.site import Caller, CallStack

_SUMS_KEPT = 2048


class Layout(NamedTuple):
    how: Spread
    members: tuple[int, ...]
    site: CallStack  # of the call that arranged it


_wrappers: weakref.WeakKeyDictionary[Any, CallStack] = weakref.WeakKeyDictionary()  # FullyShardedDataParallel
_parallelized: weakref.WeakKeyDictionary[nn.Module, Layout] = weakref.WeakKeyDictionary()
# What the program's own all_reduce calls had lately: the elements of each storage.
_summed: dict[StorageWeakRef, tuple[range, Layout]] = {}
_stages: weakref.WeakSet[Any] = weakref.WeakSet()  # of pipelines that span ranks


def install() -> None:
    patch.when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        lambda module: patch.observe(module.FullyShardedDataParallel, "__init__", after=_wrapped),
    )
    patch.when_imported(
        "torch.distributed.tensor.parallel.api",
        lambda module: patch.observe(module, "parallelize_module", after=_parallelizing),
    )
    patch.when_imported(
        "torch.distributed.pipelining.stage",
        lambda module: patch.observe(module._PipelineStageBase, "__init__", after=_staged),
    )


def _wrapped(caller: FrameType, result: None, wrapper: Any, *arguments: Any, **named: Any) -> None:
    _wrappers[wrapper] = Stack().site(values=False)


def _parallelizing(
    caller: FrameType, result: Any, module: Any, device_mesh: Any = None, parallelize_plan: Any = None, **named: Any
) -> None:
    if caller.f_code.co_name == "parallelize_module" or device_mesh is None or not isinstance(parallelize_plan, dict):
        return
    # A style of the program's own may leave shards in plain tensors.
    if isinstance(module, Hashable) and all(
        type(each).__module__.startswith("torch.") for each in parallelize_plan.values()
    ):
        _parallelized[module] = Layout("tensor parallel", _ranks(device_mesh.get_group()), Stack().site(values=False))


def _staged(caller: FrameType, result: None, stage: Any, *arguments: Any, **named: Any) -> None:
    if stage.group_size > 1:
        _stages.add(stage)


def see_collective(plan: Plan, members: tuple[int, ...], stack: Stack) -> None:
    if _parallelized and any(frame.f_code.co_name == "forward" for frame in stack.user):
        by_torch = any(map(stack.passes_through, ("/torch/distributed/tensor/", "/torch/distributed/fsdp/")))
        if not by_torch or stack.via.startswith("DTensor."):
            _parallelized.clear()  # the model communicates by itself, so a plain parameter may be a shard or an expert
    if plan.call == "all_reduce" and plan.signature.reduction in ("SUM", "AVG") and not stack.via:
        if len(_summed) == _SUMS_KEPT:
            del _summed[next(iter(_summed))]
        start, layout = (
            plan.subject.storage_offset(),
            Layout("by hand", mirror.among(members), stack.site(values=False)),
        )
        _summed[StorageWeakRef(plan.subject.untyped_storage())] = range(start, start + plan.subject.numel()), layout


def _ranks(group: Any) -> tuple[int, ...]:
    known = dist.distributed_c10d._world.pg_group_ranks
    return mirror.among(tuple(known[group])) if group in known else ()


def _flattened() -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Each FSDP wrapper, with the parameters that stand for its flat one."""
    for wrapper in list(_wrappers):
        if handle := wrapper._handle:
            yield wrapper, [handle.flat_param, *(handle.flat_param._params or ())]


def is_distributed(tensor: object) -> bool:
    return any(each.__name__ == "DTensor" for each in type(tensor).__mro__)


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_distributed(tensor) else tensor


def of(parameters: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Layout]]:
    """Each group of ranks that holds copies or shards of a parameter. DDP's have an observer of their own."""
    flat = {id(each): wrapper for wrapper, held in _flattened() for each in held}
    beside = {id(each): layout for module, layout in list(_parallelized.items()) for each in module.parameters()}
    for parameter in parameters:
        if id(parameter) in flat:
            found = list(_of_wrapper(flat[id(parameter)]))
        else:
            found = list(_of_mesh(parameter)) if is_distributed(parameter) else []
            spanned = {rank for each in found for rank in each.members}
            layout = beside.get(id(parameter))
            # DDP turns shards into plain tensors, and keeps what they were in `_st_info`.
            if layout and len(spanned.intersection(layout.members)) < 2 and not hasattr(parameter, "_st_info"):
                found.append(layout)
            found = found or list(_of_gradient(parameter.grad))
        yield from ((parameter, layout) for layout in found if len(layout.members) > 1)


def _of_gradient(gradient: torch.Tensor | None) -> Iterator[Layout]:
    if gradient is not None and type(gradient) is torch.Tensor and gradient.layout == torch.strided:
        summed = _summed.get(StorageWeakRef(gradient.untyped_storage()))
        if summed and gradient.storage_offset() in summed[0]:
            yield summed[1]


def _of_wrapper(wrapper: Any) -> Iterator[Layout]:
    site, is_sharded = _wrappers[wrapper], wrapper._handle.uses_sharded_strategy
    if is_sharded:
        yield Layout("shards", _ranks(wrapper.process_group), site)
    if not wrapper._comm_hook:  # with one, the copies may drift by design
        copies = getattr(wrapper, "_inter_node_pg", None) if is_sharded else wrapper.process_group
        yield Layout("replicas", _ranks(copies), site)


def _of_mesh(parameter: Any) -> Iterator[Layout]:
    if parameter.device_mesh.get_coordinate() is None:
        return
    made = core.origin(local(parameter))
    site = CallStack((Caller(made.whole_line, "", {}),) if made else ())
    for dimension, placement in enumerate(parameter.placements):
        members = _ranks(parameter.device_mesh.get_group(dimension))
        yield Layout("replicas" if placement.is_replicate() else "shards", members, site)


def fsdp_shards() -> set[int]:
    """The ids of the plain tensors that are now one rank's share of a parameter."""
    sharded = (held for wrapper, held in _flattened() if wrapper._handle.is_sharded(wrapper._handle.flat_param))
    return {id(each) for held in sharded for each in held}


def stage_parameters() -> set[int]:
    return {id(each) for stage in list(_stages) for each in stage.submod.parameters()}
