"""A DistributedSampler repeats samples so that all ranks get as many. Is a pass without training summed with them?"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from drygpu.machine import patch, values
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol.observations import PaddedSum
from drygpu.protocol.site import CallStack, Site
from drygpu.usercode import is_user_file

_FEW = 64  # the most elements in a tensor that may carry a count of samples, which is sent alone or with a few sums


class Padded(NamedTuple):
    sampler: Site
    loop: CallStack
    samples: int
    dealt: int  # to all ranks together
    own: int  # to this rank, of which the last is a repeat


_made: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
_latest: Padded | None = None  # until the next pass begins, or a backward pass shows that this one trains


def install() -> None:
    patch.observe(DistributedSampler, "__init__", after=_building)


def _building(caller: FrameType, result: None, sampler: Any, *arguments: Any, **named: Any) -> None:
    """A library that adds the sampler itself also takes the repeats out, or says that it does not."""
    if type(sampler).__iter__ is DistributedSampler.__iter__ and is_user_file(caller.f_code.co_filename):
        _made[sampler] = Site(caller.f_code.co_filename, caller.f_lineno)


def begin(loader: Any, sampler: DistributedSampler[Any] | None, loop: CallStack) -> None:
    global _latest
    _latest, batches = None, loader.batch_sampler
    if sampler is None or sampler not in _made or not (batches is None or type(batches) is BatchSampler):
        return
    samples, own = len(loader.dataset), sampler.num_samples
    last_is_dropped = batches is not None and batches.drop_last and own % batches.batch_size
    if sampler.dataset is loader.dataset and sampler.rank + (own - 1) * sampler.num_replicas >= samples:
        _latest = None if last_is_dropped else Padded(_made[sampler], loop, samples, sampler.total_size, own)


def forget() -> None:
    global _latest
    _latest = None


def see_collective(call: str, inputs: Sequence[torch.Tensor], members: tuple[int, ...], stack: Stack) -> None:
    if _latest is None or call not in ("all_reduce", "reduce", "all_gather", "gather") or not stack.from_python:
        return
    few = (values.real(each) for each in inputs if each.numel() <= _FEW)
    numbers = [number for each in few if each is not None for number in each.flatten().tolist()]
    counts = tuple(count for count in (_latest.own - 1, _latest.own) if count in numbers)
    link.current().note(PaddedSum(*_latest, call, stack.site(values=False), counts))


def after_backward(*, during_pass: bool) -> None:
    if _latest is not None and during_pass:
        link.current().note(PaddedSum(*_latest, "backward", CallStack(), ()))
    forget()
