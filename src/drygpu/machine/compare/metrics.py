"""Writes down the numbers that the user's code takes out of tensors, and those that it prints."""

from __future__ import annotations

import builtins
import collections
import linecache
import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from drygpu.machine import backward, patch
from drygpu.machine.compare import samples, steps, tensors, trace
from drygpu.machine.nccl import announcements
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol.site import Site
from drygpu.protocol.training import PRINTED, Combined, Read
from drygpu.usercode import is_user_file, variables_of

_MOST = 8  # numbers in one read, and reads of one line between two steps. Beyond that they are data, not metrics

_FIELD = re.compile(r"\{(\w+)[:=}]")  # a variable in an f-string

_reads: collections.Counter[Site] = collections.Counter()
_combining: set[Site] = set()
_reduced: dict[int, StorageWeakRef] = {}  # by address, which the weak reference keeps from being used again


def install() -> None:
    for name in ("item", "tolist", "__float__", "__int__", "numpy"):
        patch.observe(torch.Tensor, name, after=_read)
    patch.observe(builtins, "print", before=_printing)
    announcements.collective.listeners.append(_collective)
    steps.step_listeners += [_reads.clear, _combining.clear, _reduced.clear]


def _collective(call: str, inputs: Sequence[torch.Tensor], members: tuple[int, ...], stack: Stack) -> None:
    is_of_training = backward.is_running() or (stack.via and stack.passes_through("/fsdp/"))
    if call in ("barrier", "broadcast") or is_of_training or not stack.lines:
        return
    if stack.lines[0] not in _combining:
        _combining.add(stack.lines[0])
        trace.write(Combined(stack.lines[0]))
    for tensor in tensors.given_to(stack) if call in ("all_reduce", "reduce") else ():
        if type(tensor) is torch.Tensor and not tensor.is_sparse and tensor.numel() <= _MOST:
            _reduced[tensor.untyped_storage()._cdata] = StorageWeakRef(tensor.untyped_storage())


def _read(caller: FrameType, result: Any, tensor: torch.Tensor, **named: Any) -> None:
    if caller.f_code.co_name == "__format__" and caller.f_back:
        caller = caller.f_back
    if not samples.has_model_run or not is_user_file(caller.f_code.co_filename) or tensor.dim() > 1:
        return
    line = Site(caller.f_code.co_filename, caller.f_lineno)
    if tensor.numel() > _MOST or tensor.is_complex() or tensor.dtype == torch.bool or _reads[line] > _MOST:
        return
    values = tuple(map(float, result if isinstance(result, list) else getattr(result, "flat", [result])))
    is_plain = type(tensor) is torch.Tensor and not tensor.is_sparse
    is_reduced = is_plain and tensor.untyped_storage()._cdata in _reduced
    _write(Read(line, values, is_reduced, samples.is_evaluating and not tensor.requires_grad))


def _printing(caller: FrameType, *shown: Any, **named: Any) -> None:
    """The ranks may have combined their numbers in Python, after taking them out of tensors."""
    file = caller.f_code.co_filename
    line = Site(file, caller.f_lineno, PRINTED)
    if samples.has_model_run and is_user_file(file) and _reads[line] <= _MOST:
        names = _FIELD.findall(linecache.getline(file, caller.f_lineno))
        shown += tuple(map(variables_of(caller).get, names)) if names else ()
        if values := tuple(float(each) for each in shown if issubclass(type(each), float)):
            _write(Read(line, values, False, samples.is_evaluating))


def _write(read: Read) -> None:
    _reads[read.line] += 1
    trace.write(read if _reads[read.line] <= _MOST else read._replace(values=None))
