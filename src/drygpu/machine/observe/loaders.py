"""DataLoaders: how many batches each loop got, and whether a DistributedSampler deals the same order twice."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from drygpu.machine import patch
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import padding
from drygpu.protocol import observations as seen
from drygpu.protocol.site import CallStack, Site


@dataclass
class Pass:
    """One iteration over a loader."""

    site: CallStack
    sampler: Any  # a weak reference to its DistributedSampler, or None
    order: tuple[int, int] | None  # the seed and epoch that shuffle it
    batches: int = 0
    trained: bool = False


_passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
_last_trained: weakref.WeakKeyDictionary[Any, tuple[object, ...]] = weakref.WeakKeyDictionary()  # for each sampler
_longest: dict[Site, int] = {}
latest: Pass | None = None  # the one whose batch the program is working on


def install() -> None:
    for name in ("__init__", "_reset"):  # persistent workers start anew in the second
        patch.observe(_BaseDataLoaderIter, name, after=_begin)
    patch.wrap(_BaseDataLoaderIter, "__next__", _counting)


def _counting(plain_next: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(plain_next)
    def __next__(self: Any) -> Any:
        try:
            batch = plain_next(self)
        except StopIteration:
            _advance(_passes.get(self), ended=True)
            raise
        _advance(_passes.get(self), ended=False)
        return batch

    return __next__


def forget() -> None:
    _longest.clear()


def stepped(optimizer: Any) -> None:
    """Only a pass that trains counts: a validation loader may well repeat its order."""
    if latest is None or latest.trained or latest.order is None or (sampler := latest.sampler()) is None:
        return
    latest.trained = True
    now = (latest.order, weakref.ref(optimizer))
    if _last_trained.get(sampler) == now and (connection := link.existing()) and (place := latest.site.innermost):
        connection.note(seen.SameOrder(place, latest.site, latest.order[1]))
    _last_trained[sampler] = now


def _begin(caller: object, result: None, iterator: Any, loader: Any, *arguments: Any, **named: Any) -> None:
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
    # A subclass that shuffles in its own way may not need the epoch.
    shuffles = sampler is not None and type(sampler).__iter__ is DistributedSampler.__iter__ and sampler.shuffle
    order = (sampler.seed, sampler.epoch) if sampler is not None and shuffles else None
    _passes[iterator] = Pass(Stack().site(values=False), weakref.ref(sampler) if order else None, order)
    padding.begin(loader, sampler, _passes[iterator].site)


def _advance(current: Pass | None, *, ended: bool) -> None:
    global latest
    latest = None if ended else current
    connection = link.existing()
    if current is None or connection is None or not (place := current.site.innermost):
        return
    if ended:
        connection.note(seen.LoaderEnded(place, current.batches))
        return
    current.batches += 1
    if current.batches > _longest.get(place, 0):
        _longest[place] = current.batches
        connection.note(seen.LoaderReached(place, current.batches))
