"""Follows the groups that torch.distributed makes, and the methods of a group that do not go through an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from drygpu.machine import compat, patch, unsupported
from drygpu.machine.nccl import gloo, link, membership, mirror, operators, pending, standin, work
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
    if compat.has(compat.BACKENDS_AS_PLUGINS):
        for name in _NAMES:
            c10d.Backend.register_backend(name, _plugin, extended_api=True, devices=["cuda"], _backend_type=_Kind.NCCL)
    # torch's flight recorder must not attach itself to the stand-in.
    patch.wrap(c10d, "_FR_SELF_RECORDING_BACKENDS", lambda names: {*names, *_NAMES})
    _replace("_start_coalescing", lambda plain, group, device_type: _if_gpu(device_type, group.start_batch, plain))
    _replace("_end_coalescing", lambda plain, group, device_type: _if_gpu(device_type, group.end_batch, plain))
    _replace("barrier", _barrier)
    _replace("split_group", _split)
    for name in ("shutdown", "abort"):
        patch.wrap(dist.ProcessGroup, name, functools.partial(_leaving_first, abort=name == "abort"))
    _replace("_get_sequence_number_for_group", lambda plain, group: group.collectives)
    _replace("_enable_collectives_timing", lambda plain, group: None)
    patch.wrap(c10d, "_create_process_group_wrapper", _unless_nccl)
    patch.wrap(torch.nn.parallel.DistributedDataParallel, "_register_builtin_comm_hook", _compressing_in_python)
    if link.settings.shapes_only:
        for module in (c10d, dist):
            patch.wrap(module, "monitored_barrier", _plain_if_mirrored)
    patch.wrap(c10d, "_create_shrunk_process_group", _adopting_shrunk_group)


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
        is_split = default.bound_device_id is not None and backends.get("cuda") in _NAMES
        parent = membership.groups_of(default).nccl if is_split else None
        link.current().note(NewGroup(int(name), ranks, Stack().site(), parent is not None))
        if parent is not None:
            membership.meet("split", world, call)
            parent.splits += 1
    if ranks and world.number not in ranks:
        return create()
    seat = Seat(ranks or world.members, given["group_rank"])
    name = membership.unique(name, seat)
    if "gloo" in backends.values() and isinstance(timeout, timedelta) and timeout >= gloo.SHORTEST_WATCHED:
        membership.meet(name, seat, call, on_gloo=True)
    process_group, store = create()
    if not any(membership.groups_of(process_group)):  # given a tag, torch may return an existing group
        _adopt(process_group, name, seat, backends, timeout, call)
    return process_group, store


def _adopt(process_group: Any, name: str, seat: Seat, backends: dict[str, str], timeout: timedelta, call: str) -> None:
    membership.register(process_group, name, seat, backends, timeout)
    nccl = membership.groups_of(process_group).nccl
    standin.claim(process_group, nccl)
    if nccl and (device := process_group.bound_device_id) is not None and device.type == "cuda":
        nccl.connect(device.index, call)


def _plugin(given: Any, options: Any) -> standin.ProcessGroupNCCL:
    if options is not None and not isinstance(options, standin.ProcessGroupNCCL.Options):
        raise AssertionError("Expected backend_options argument to be of type ProcessGroupNCCL.Options")
    backend = standin.ProcessGroupNCCL(given.store, given.group_rank, given.group_size, options)
    backend.options._timeout = given.timeout
    backend.options.global_ranks_in_group, backend.options.group_name = given.global_ranks_in_group, given.group_id
    return backend


def _replace(name: str, on_nccl: Callable[..., Any]) -> None:
    """For a group with NCCL, call `on_nccl(the plain call, the Group, the arguments)` in place of a method."""

    def make(method: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(self: Any, *arguments: Any, **named: Any) -> Any:
            plain = functools.partial(method, self, *arguments, **named)
            nccl = membership.groups_of(self).nccl
            return on_nccl(plain, nccl, *arguments, **named) if nccl else plain()

        return replacement

    patch.wrap(dist.ProcessGroup, name, make)


def _leaving_first(method: Callable[[Any], None], *, abort: bool) -> Callable[[Any], None]:
    def replacement(self: Any) -> None:
        membership.leave(self, abort=abort)
        method(self)

    return replacement


def _plain_if_mirrored(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def monitored_barrier(group: Any = None, *arguments: Any, **named: Any) -> Any:
        on_gloo = mirror.live and dist.get_backend(group) == "gloo"
        return dist.barrier(group) if on_gloo else original(group, *arguments, **named)

    return monitored_barrier


def _unless_nccl(wrap_for_debugging: Callable[..., Any]) -> Callable[..., Any]:
    """In debug mode torch wraps each backend in one that compares the ranks' calls. A `Group` compares them itself."""

    def create(wrapped_pg: Any, *arguments: Any, **named: Any) -> Any:
        is_nccl = isinstance(wrapped_pg, standin.ProcessGroupNCCL)
        return wrapped_pg if is_nccl else wrap_for_debugging(wrapped_pg, *arguments, **named)

    return create


def _compressing_in_python(register: Callable[..., None]) -> Callable[..., None]:
    """DDP's built-in FP16 hook accepts only a future that C++ made, so use torch's Python hook that does the same."""

    @functools.wraps(register)
    def _register_builtin_comm_hook(self: Any, comm_hook_type: Any) -> None:
        if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS:
            return register(self, comm_hook_type)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        self.logger._set_comm_hook_name(str(comm_hook_type))
        dist._register_comm_hook(self.reducer, self.process_group, fp16_compress_hook)

    return _register_builtin_comm_hook


def shrink(
    backend: standin.ProcessGroupNCCL, excluded: list[int], flags: int, options: Any
) -> standin.ProcessGroupNCCL:
    """The first half of shrink_group: the members who stay meet, and each gets a backend with its new rank."""
    parent: Group = backend.group
    if not parent.is_connected:
        raise RuntimeError("Primary NCCL communicator is not initialized")
    if backend.bound_device_id is None:  # torch would register the new backend for the CPU
        unsupported.refuse("shrink_group on a group without device_id", "Pass device_id= to init_process_group.")
    staying = tuple(member for number, member in enumerate(parent.seat.members) if number not in excluded)
    seat = Seat(staying, staying.index(parent.seat.members[parent.seat.number]))
    if flags == c10d.SHRINK_ABORT:
        parent.close(wait=False)
    membership.meet(f"shrinking of {parent.name}", seat, "shrink_group")
    shrunk = standin.ProcessGroupNCCL(None, seat.number, seat.size, options or backend.options)
    shrunk.options.global_ranks_in_group = list(staying)
    return shrunk


def _adopting_shrunk_group(create: Callable[..., Any]) -> Callable[..., Any]:
    """The second half of shrink_group. A shrunk default group is a new job, whose ranks are numbered from 0."""

    def create_and_adopt(backend: Any, ranks: list[int], metadata: dict[str, Any], is_default_group: bool) -> Any:
        process_group = create(backend, ranks, metadata, is_default_group)
        if isinstance(backend, standin.ProcessGroupNCCL):
            seat = Seat(tuple(backend.options.global_ranks_in_group), backend.rank())
            if is_default_group:
                membership.join(metadata["store"], seat.number, seat.size)
                seat = membership.world()
            name = membership.unique(metadata["new_group_name"], seat)
            _adopt(process_group, name, seat, {"cuda": "nccl"}, standin.TIMEOUT, "shrink_group")
        return process_group

    return create_and_adopt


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
    """Replaces ProcessGroup.split_group, whose C++ would ask the stand-in backend to split itself."""
    parent = plain.args[0]
    membership.meet(f"split of {nccl.name}", nccl.seat, "split_group")
    nccl.splits += 1
    if nccl.seat.number not in ranks:
        return None
    seat = Seat(tuple(nccl.seat.members[rank] for rank in ranks), ranks.index(nccl.seat.number))
    store, timeout = dist.PrefixStore(f"{group_name}/", parent.get_group_store()), timeout or standin.TIMEOUT
    process_group, backends = dist.ProcessGroup(store, seat.number, seat.size), {"cuda": "nccl"}
    process_group._set_default_backend(_Kind.NCCL)
    backend = standin.ProcessGroupNCCL(store, seat.number, seat.size, opts)
    process_group._register_backend(torch.device("cuda"), _Kind.NCCL, backend)
    if membership.groups_of(parent).gloo and (device_types is None or torch.device("cpu") in device_types):
        backends["cpu"] = "gloo"
        backend = c10d.ProcessGroupGloo(store, seat.number, seat.size, timeout)
        process_group._register_backend(torch.device("cpu"), _Kind.GLOO, backend)
    process_group._set_group_name(group_name)
    process_group._set_group_desc(group_desc or f"{parent.group_desc}:split")
    process_group.bound_device_id = parent.bound_device_id
    _adopt(process_group, membership.unique(group_name, seat), seat, backends, timeout, "split_group")
    return process_group
