"""`--batches N`: every DataLoader is at most N batches long, both when it is iterated and when it is asked."""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from drygpu.machine import patch
from drygpu.machine.nccl import announcements
from drygpu.machine.shortcuts import handlers
from drygpu.protocol import records
from drygpu.protocol.observations import FullLength
from drygpu.protocol.site import Site
from drygpu.usercode import is_user_file, user_line

_NOTE = (
    "--batches {} cut the loaders short. That hides what only later batches show, such as a small last batch, memory "
    "that grows, or uneven shards of a data set that has no length."
)


@dataclass
class _Pass:
    length: int | None  # the true one
    batches: int = 0
    groups: set[tuple[int, ...]] | None = None  # the members of those that have had a collective after every batch


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
_groups_since_batch: set[tuple[int, ...]] = set()


def install(limit: int) -> None:
    for owner in (DataLoader, _BaseDataLoaderIter):
        patch.wrap(owner, "__len__", lambda plain: functools.wraps(plain)(lambda self: min(plain(self), limit)))
    for name in ("__init__", "_reset"):  # persistent workers start anew in the second
        patch.observe(_BaseDataLoaderIter, name, after=_begin)
    patch.wrap(_BaseDataLoaderIter, "__next__", functools.partial(_limited, limit))
    announcements.collective.listeners.append(lambda call, inputs, members, stack: _groups_since_batch.add(members))
    patch.when_imported("torch.distributed.algorithms.join", _watch_join)


def _begin(caller: FrameType, result: None, iterator: Any, loader: Any, *arguments: Any, **named: Any) -> None:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    try:
        length = None if isinstance(loader.dataset, IterableDataset) else len(sampler)
    except (TypeError, NotImplementedError):  # an endless sampler
        length = None
    _passes[iterator] = _Pass(length)


def _limited(limit: int, plain_next: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(plain_next)
    def __next__(self: Any) -> Any:
        current = _passes.setdefault(self, _Pass(None))
        if current.batches:
            current.groups = (
                set(_groups_since_batch) if current.groups is None else current.groups & _groups_since_batch
            )
        _groups_since_batch.clear()
        if current.batches == limit and _may_end(sys._getframe(1)):
            _cut_short(current, limit)
            raise StopIteration
        current.batches += 1
        try:
            return plain_next(self)
        except StopIteration:
            _note_length(current)
            raise

    return __next__


def _may_end(caller: FrameType | None) -> bool:
    """A bare `next(batches)` of the user's counts on more batches, and would crash."""
    while caller is not None and caller.f_code.co_name == "__next__":
        caller = caller.f_back
    if caller is None or not is_user_file(caller.f_code.co_filename) or "next" not in caller.f_code.co_names:
        return True
    in_loop_head = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "FOR_ITER"
    return in_loop_head or handlers.catches(caller, StopIteration)


def _cut_short(current: _Pass, limit: int) -> None:
    if current.length != limit:
        records.write_note(_NOTE.format(limit))
    _note_length(current)


def _note_length(current: _Pass) -> None:
    line = user_line()
    if line and current.length is not None and current.groups and dist.is_initialized():
        from drygpu.machine.nccl import link

        link.current().note(FullLength(Site(line.file, line.line), current.length, tuple(current.groups)))


def _watch_join(module: Any) -> None:
    """Under `Join`, uneven shards are allowed for."""

    def joining(caller: FrameType, context: Any) -> None:
        announcements.collective.listeners.append(lambda *arguments: _groups_since_batch.clear())

    patch.observe(module.Join, "__enter__", before=joining)
