"""Follows the groups that torch.distributed makes, and the methods of a group that do not go through an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from drygpu.machine.nccl import gloo, link, membership, operators, pending, standin, work
from drygpu.machine.nccl.collectives import Seat
from drygpu.machine.nccl.group import Group
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol.observations import NewGroup

_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
_Kind = dist.ProcessGroup.BackendType


@functools.cache
def install() -> None:
    operators.install()
    pending.install()
    work.install()
    if hasattr(c10d, "_create_nccl_process_group"):  # from torch 2.14 on, the built-in backends are plugins too
        for name in _NAMES:
            c10d.Backend.register_backend(name, _plugin, extended_api=True, devices=["cuda"], _backend_type=_Kind.NCCL)
        if hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):  # or torch's flight recorder would ask the stand-in
            c10d._FR_SELF_RECORDING_BACKENDS.update(_NAMES)
    _replace("_start_coalescing", lambda plain, group, device_type: _if_gpu(device_type, group.start_batch, plain))
    _replace("_end_coalescing", lambda plain, group, device_type: _if_gpu(device_type, group.end_batch, plain))
    _replace("barrier", _barrier)
    _replace("split_group", _split)
    for name in ("shutdown", "abort"):
        _follow_leaving(name)


def new_group(given: dict[str, Any], create: Callable[[], Any]) -> Any:
    """`create` is torch's own way to make the group, and `given` its arguments."""
    name, ranks, timeout = given["group_name"], tuple(given["global_ranks_in_group"]), given["timeout"]
    backends = c10d.BackendConfig(given["backend"]).get_device_backend_map()
    if not any(backend in (*_NAMES, "gloo") for backend in backends.values()):
        return create()
    call = "new_group" if ranks else "init_process_group"
    if not ranks:
        membership.join(given["store"], given["group_rank"], given["group_size"])
    world = membership.world()
    if ranks and name.isdecimal():  # named by a counter, which every rank must advance, and not by its members
        default = c10d._get_default_group()
        splits = default.bound_device_id is not None and membership.groups_of(default)[0] is not None
        splits = splits and backends.get("cuda") in _NAMES
        link.current().note(NewGroup(int(name), ranks, Stack().site(), splits))
        if splits:
            membership.meet("split", world, call)
    if ranks and world.number not in ranks:
        return create()
    seat = Seat(ranks or world.members, given["group_rank"])
    name = membership.unique(name, seat)
    if "gloo" in backends.values() and isinstance(timeout, timedelta) and timeout >= gloo.SHORTEST_WATCHED:
        membership.meet(name, seat, call, on_gloo=True)
    process_group, store = create()
    if membership.groups_of(process_group) == (None, None):  # else a tag has found an existing one
        _adopt(process_group, name, seat, backends, timeout, call)
    return process_group, store


def _adopt(process_group: Any, name: str, seat: Seat, backends: dict[str, str], timeout: timedelta, call: str) -> None:
    standin.claim(process_group)
    membership.register(process_group, name, seat, backends, timeout)
    nccl, _ = membership.groups_of(process_group)
    if nccl and (device := process_group.bound_device_id) is not None and device.type == "cuda":
        nccl.connect(device.index, call)


def _plugin(given: Any, options: Any) -> standin.ProcessGroupNCCL:
    backend = standin.ProcessGroupNCCL(given.store, given.group_rank, given.group_size, options)
    backend.options._timeout = given.timeout
    backend.options.global_ranks_in_group, backend.options.group_name = given.global_ranks_in_group, given.group_id
    return backend


def _replace(name: str, on_nccl: Callable[..., Any]) -> None:
    """For a group with NCCL, call `on_nccl(the plain call, the Group, the arguments)` in place of a method."""
    method = getattr(dist.ProcessGroup, name)

    def replacement(self: Any, *arguments: Any, **named: Any) -> Any:
        plain = functools.partial(method, self, *arguments, **named)
        nccl, _ = membership.groups_of(self)
        return on_nccl(plain, nccl, *arguments, **named) if nccl else plain()

    setattr(dist.ProcessGroup, name, replacement)


def _follow_leaving(name: str) -> None:
    method = getattr(dist.ProcessGroup, name)

    def replacement(self: Any) -> None:
        membership.leave(self, abort=name == "abort")
        method(self)

    setattr(dist.ProcessGroup, name, replacement)


def _if_gpu(device: Any, on_gpu: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return on_gpu() if torch.device(device).type == "cuda" else otherwise()


def _barrier(plain: Callable[[], Any], group: Group, opts: Any = None, **_: Any) -> Any:
    """torch allocates a byte on the current GPU to pick the operator's kernel, which must not count as using it."""
    if getattr(getattr(opts, "device", None), "type", None) == "cpu":
        return plain()
    with torch.cuda.device(group.barrier_device(getattr(opts, "device_ids", ()))):
        return plain()


def _split(
    plain: functools.partial[Any],
    nccl: Group,
    ranks: list[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str = "",
    group_desc: str | None = None,
    device_types: list[torch.device] | None = None,
) -> Any:
    """ProcessGroup.split_group, which in C++ would ask the stand-in to split itself."""
    parent = plain.args[0]
    membership.meet(f"split of {nccl.name}", nccl.seat, "split_group")
    if nccl.seat.number not in ranks:
        return None
    seat = Seat(tuple(nccl.seat.members[rank] for rank in ranks), ranks.index(nccl.seat.number))
    store, timeout = dist.PrefixStore(f"{group_name}/", parent.get_group_store()), timeout or standin.TIMEOUT
    process_group, backends = dist.ProcessGroup(store, seat.number, seat.size), {"cuda": "nccl"}
    process_group._set_default_backend(_Kind.NCCL)
    backend = standin.ProcessGroupNCCL(store, seat.number, seat.size, opts)
    process_group._register_backend(torch.device("cuda"), _Kind.NCCL, backend)
    if membership.groups_of(parent)[1] and (device_types is None or torch.device("cpu") in device_types):
        backends["cpu"] = "gloo"
        backend = c10d.ProcessGroupGloo(store, seat.number, seat.size, timeout)
        process_group._register_backend(torch.device("cpu"), _Kind.GLOO, backend)
    process_group._set_group_name(group_name)
    process_group._set_group_desc(group_desc or f"{parent.group_desc}:split")
    process_group.bound_device_id = parent.bound_device_id
    _adopt(process_group, membership.unique(group_name, seat), seat, backends, timeout, "split_group")
    return process_group
