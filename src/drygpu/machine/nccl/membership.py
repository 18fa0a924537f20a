"""Which job and which groups this process belongs to, from init_process_group to its exit."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from drygpu.machine import unsupported
from drygpu.machine.nccl import announcements, group, link, mirror
from drygpu.machine.nccl.collectives import Seat
from drygpu.machine.nccl.gloo import GlooGroup, MirroredGroup
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.start import lifetime
from drygpu.protocol import records, wire


class Groups(NamedTuple):
    """What stands behind one of torch's process groups. Both are None for another backend, such as MPI."""

    nccl: group.Group | None = None
    gloo: GlooGroup | None = None


_groups: weakref.WeakKeyDictionary[Any, Groups] = weakref.WeakKeyDictionary()
_open: list[Any] = []
_made: collections.Counter[tuple[str, tuple[int, ...]]] = collections.Counter()
_world: Seat | None = None
_pid: int | None = None  # of the process that joined: a forked child inherits all of the above
_exit_code: object = None


def join(store: Any, rank: int, size: int) -> None:
    global _world, _pid, _exit_code
    if _pid is None:
        _watch_exit()
    if _pid != os.getpid():
        _open.clear()
    _world, _pid, _exit_code = Seat(tuple(range(size)), rank), os.getpid(), None
    _made.clear()
    mirror.join(rank, size)
    records.set_rank(rank)
    started_all = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    agent = os.getppid() if started_all and os.environ.get("RANK") == str(rank) else None
    link.current().send(wire.Join(_job_name(store), rank, size, _pid, link.settings.node, agent, mirror.live))
    link.init_line = next(iter(Stack().lines), None)
    announcements.joined()


def world() -> Seat:
    """This rank's seat in the job. If the default group has another backend, such as MPI, the rank joins only now."""
    if _world is None or _pid != os.getpid():
        join(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
    assert _world is not None
    return _world


def unique(name: str, seat: Seat) -> str:
    """A name that no earlier group had. torch reuses a name when a group is destroyed and made again."""
    _made[name, seat.members] += 1
    return name + "'" * (_made[name, seat.members] - 1)


def meet(name: str, seat: Seat, call: str, *, on_gloo: bool = False) -> None:
    if link.current().socket is not None:
        group.meet(wire.Channel(name, seat.members, "connect", gloo=on_gloo), seat.number, call)


def register(process_group: Any, name: str, seat: Seat, backends: dict[str, str], timeout: timedelta) -> None:
    nccl = on_gloo = None
    if backends.get("cuda", "").startswith("nccl"):
        if link.current().socket is None and seat.size > 1:
            unsupported.refuse("an NCCL group of several ranks without its launcher", "Start it with `drygpu run`.")
        bound = process_group.bound_device_id
        nccl = group.Group(name, seat, bound.index if bound is not None and bound.type == "cuda" else None)
    if "gloo" in backends.values():
        on_gloo = (GlooGroup if mirror.live is None else MirroredGroup)(name, seat, timeout)
        if "cpu" not in backends:  # its GPU tensors reach gloo as host tensors
            backend = process_group._get_backend(torch.device("cuda"))
            process_group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    link.current().send(wire.Patience(name, timeout.total_seconds()))
    _groups[process_group] = Groups(nccl, on_gloo)
    _open.append(process_group)


def groups_of(process_group: Any, *, on_gpu: bool = False) -> Groups:
    groups = _groups.get(process_group)
    if groups is None and on_gpu and process_group.name() in ("nccl", "gloo"):
        what = "GPU tensors in a process group that was destroyed, or that torch.distributed did not make"
        unsupported.refuse(what, "Make the group with init_process_group or new_group.")
    return groups or Groups()


def leave(process_group: Any, *, abort: bool = False) -> None:
    global _world
    if process_group is dist.group.WORLD:
        _world = None
    if _pid != os.getpid() or process_group not in _open:
        return
    _open.remove(process_group)
    # In a `finally` block, waiting here would hide the exception behind a hang.
    error = sys.exc_info()[1]
    failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
    orderly = not failing and not abort
    if orderly:
        announcements.leaving()
    groups = [each for each in _groups[process_group] if each]
    for each in groups:
        each.close(wait=orderly)
    name = groups[0].name if groups and _open else None
    link.current().send(wire.Leave(name, Stack().site(), not orderly))


def _job_name(store: Any) -> str:
    """A name that tells this job from others under the same launcher. Finding it sends nothing to the store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        place = f"port {store.port}"
    elif isinstance(store, dist.FileStore):
        place = os.path.realpath(store.path)
    elif isinstance(store, dist.HashStore):
        place = f"process {os.getpid()}"
    else:
        place = type(store).__name__
    return f"{place}, restart {os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def _watch_exit() -> None:
    """The arbiter must tell a rank that left, which hangs the others, from one that crashed."""

    def exiting(status: object, at_once: bool) -> None:
        global _exit_code
        _exit_code = status
        if at_once:  # how multiprocessing ends a forked child
            _at_exit(clean=not status)

    lifetime.exit_listeners.append(exiting)
    known = getattr(sys, "last_value", None)

    @atexit.register
    def ending() -> None:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__package__") in ("multiprocessing", "multiprocess"):
            return  # newer Pythons run these hooks in a forked child too, but its status is known only at `_exit`
        # pytest leaves a failed test's exception in sys.last_value too, and then the process has failed as well.
        _at_exit(clean=not _exit_code and getattr(sys, "last_value", None) is known)


def _at_exit(*, clean: bool) -> None:
    global _pid
    connection = link.existing()
    if _pid != os.getpid() or connection is None or connection.socket is None:
        return
    if clean and _open:
        announcements.leaving()
        for process_group in reversed(_open):
            if nccl := _groups[process_group].nccl:
                nccl.close(wait=True)
    _pid = 0
    connection.send(wire.Exit(clean))
