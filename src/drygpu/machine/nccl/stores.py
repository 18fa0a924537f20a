"""A rank that waits for a key of a store is blocked, as in a collective. The wait is reported to the arbiter."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from drygpu.machine import patch, unsupported
from drygpu.machine.nccl import announcements, link, loopback, mirror
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol import wire

# Seconds between two looks at the store: short while the key may be about to come, and longer once it is late.
_NAP, _LONG_NAP = 0.002, 0.05

_served: dict[tuple[int, int], wire.Serves] = {}  # by process id and port


def install() -> None:
    for kind in (dist.TCPStore, dist.PrefixStore):
        for name in ("get", "multi_get", "wait"):
            patch.wrap(kind, name, functools.partial(_watched, name))
    patch.observe(dist.TCPStore, "__init__", after=_opened)
    announcements.joined.listeners.append(_tell_of_servers)


def _opened(caller: object, result: None, store: Any, *arguments: Any, **named: Any) -> None:
    given = dict(zip(loopback.STORE_PARAMETERS, arguments, strict=False)) | named
    if given.get("is_master"):
        _served[os.getpid(), store.port] = wire.Serves(f"port {store.port}", given.get("world_size"))
        _tell_of_servers()


def _tell_of_servers() -> None:
    for (pid, _), server in _served.items():
        if pid == os.getpid() and (connection := link.existing()):
            connection.send(server)


def _watched(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(store: Any, /, *arguments: Any, **named: Any) -> Any:
        try:
            given: tuple[Any, ...] = (*arguments, *named.values(), None, None)
            keys, timeout = [given[0]] if name == "get" else given[0], given[1]
            well_formed = type(keys) is list and all(type(key) is str for key in keys)
            if well_formed and link.existing() and dist.is_initialized() and (place := _store_name(store)):
                _await(store, place, f"store.{name}", keys, timeout if type(timeout) is timedelta else store.timeout)
            return plain(store, *arguments, **named)
        except BaseException as error:
            patch.hide_own_frames(error)
            raise

    call.__name__, call.__doc__ = name, plain.__doc__
    return call


def _store_name(store: Any) -> str | None:
    """The name under which the arbiter knows a store. None if it is neither the default store nor a TCPStore."""
    default = dist.distributed_c10d._get_default_store()
    while store is not default and type(store) is dist.PrefixStore:
        store = store.underlying_store
    return wire.DEFAULT_STORE if store is default else f"port {store.port}" if type(store) is dist.TCPStore else None


def _await(store: Any, place: str, call: str, keys: list[str], timeout: timedelta) -> None:
    """Wait for the keys under the arbiter's watch. Where it cannot watch, return early and let the store wait."""
    from drygpu.machine.nccl.gloo import SHORTEST_WATCHED

    if timeout < SHORTEST_WATCHED:
        return
    started = time.monotonic()
    while not store.check(keys):
        if time.monotonic() > started + link.ROUTINE_WAIT:
            break
        time.sleep(_NAP)
    else:
        return
    connection, rank = link.current(), dist.get_rank()
    channel = wire.Channel(place, mirror.among(tuple(range(dist.get_world_size()))), "key", rank)
    if connection.socket is None or dist.get_world_size() == 1:
        return
    missing = tuple(key for key in keys if not store.check([key]))
    seat = channel.members.index(rank)
    operation = connection.post([wire.Part(channel, seat, call, wire.Signature(call, keys=missing))], Stack())
    try:
        with connection.blocked(operation, "host") as announcement:
            while not connection.wait_at_most(operation, _LONG_NAP):
                looked_at = time.monotonic()
                if store.check(keys):
                    return
                if looked_at > started + timeout.total_seconds():
                    dist.Store.wait(store, keys, timedelta(milliseconds=1))  # torch raises its own error
                announcement = connection.renew(announcement)
                connection.send(wire.Unset(operation.number, looked_at))
    finally:
        connection.send(wire.Withdraw(operation.number))
    if operation.error == wire.NO_LIVE_RANK_SETS_IT:
        fix = "Name the rank that sets it in --live-ranks."
        unsupported.refuse(f"a wait for the key {missing[0]!r} of a store, which no live rank sets", fix)
