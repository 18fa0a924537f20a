"""Writes down what the model is given, in training and in evaluation."""

from __future__ import annotations

import operator
import threading
import zlib
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import backward, patch
from drygpu.machine.compare import batches, noise, start, tensors, trace
from drygpu.machine.observe import data_parallel, history
from drygpu.protocol.site import Site
from drygpu.protocol.training import WIDTH, Evaluated, Samples
from drygpu.usercode import frames_from

_MOST_ROWS = 4096  # samples with a checksum of their own in one step, which bounds the size of the trace

rounding = 0.0  # the epsilon of the coarsest dtype so far
has_model_run = False
is_in_forward = False  # a model has run with gradients since the last backward pass
is_evaluating = False  # the latest model ran without gradients, and not between a forward and its backward pass
_seen = Samples()
_random_state: object = None  # when the model was given its latest samples
_entrances: dict[bool, int] = {}  # the id of the first layer that was given data, with gradients and without
_switched: Site | None = None  # the latest call of `eval()`
_lock = threading.Lock()  # DataParallel's replicas run in threads


def install() -> None:
    patch.observe(nn.Module, "__call__", before=_calling)
    patch.observe(nn.Module, "eval", before=_switching)


def note_dtype(dtype: torch.dtype) -> None:
    global rounding
    if dtype.is_floating_point:
        rounding = max(rounding, torch.finfo(dtype).eps)


def take() -> Samples:
    """Those since the last step."""
    global _seen
    taken, _seen = _seen, Samples()
    return taken


def end_forward(caller: FrameType) -> None:
    global _random_state, is_in_forward, is_evaluating
    if _random_state is not None and _random_state != noise.random_state():
        trace.add_clue("noise", history.user_site(caller))
    _random_state, is_in_forward, is_evaluating = None, False, False


def _switching(caller: FrameType, module: nn.Module) -> None:
    global _switched
    _switched = history.user_site(caller)


def _calling(caller: FrameType, module: nn.Module, /, *arguments: Any, **named: Any) -> None:
    global has_model_run, is_in_forward, is_evaluating
    # A module without parameters may be a transform, which runs before the model is moved and wrapped.
    if start.waiting and next(module.parameters(), None) is not None:
        start.begin()
        _entrances.clear()
    if not _is_layer(module):
        return
    if not has_model_run:
        has_model_run = True
        start.save_texts()
    if torch.is_autocast_enabled("cuda"):
        note_dtype(torch.get_autocast_dtype("cuda"))
    given = next((each for each in (*arguments, *named.values()) if isinstance(each, torch.Tensor)), None)
    if given is None or backward.is_running():
        return
    note_dtype(given.dtype)
    trains = torch.is_grad_enabled() and trace.is_training
    is_in_forward |= trains
    is_evaluating = not is_in_forward
    if given.requires_grad or (is_in_forward and not trains):
        return
    identity = id(data_parallel.original(module) if "_is_replica" in module.__dict__ else module)
    if history.subject(_entrances.get(trains, 0)) is None:
        _entrances[trains] = identity
    if identity != _entrances[trains] or _is_rehearsal(caller) or not (samples := _describe(caller, given)):
        return
    if trains:
        _add(samples, module)
    else:
        trace.write(Evaluated(samples))


def _is_layer(module: nn.Module) -> bool:
    """One with weights and no parts, or a compiled model, inside which nothing can be seen."""
    if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
        return True
    return bool(module._parameters) or "weight" in module.__dict__ if not module._modules else False


def _is_rehearsal(caller: FrameType) -> bool:
    """A pipeline first runs each stage to learn its shapes."""
    codes = (frame.f_code for frame in frames_from(caller))
    return any("/pipelining/" in code.co_filename and "inference" in code.co_name for code in codes)


def _describe(caller: FrameType, given: torch.Tensor) -> Samples | None:
    with tensors.reading():
        if (shard := tensors.local(given)) is None or shard.values.is_complex() or not shard.values.dim():
            return None
        values = shard.values.bfloat16().view(torch.int16) if given.is_floating_point() else shard.values.long()
        values = values.contiguous()
        histogram = torch.bincount(values.view(-1) % WIDTH, minlength=WIDTH).tolist()
        memory, size = tensors.memory_of(values), values.nbytes // len(values)
        rows = [zlib.crc32(memory[row * size : (row + 1) * size]) for row in range(min(len(values), _MOST_ROWS))]
    return Samples(histogram, rows, history.user_site(caller), batches.dealer)


def _add(new: Samples, module: nn.Module) -> None:
    global _seen, _random_state
    with _lock:
        if not (module.training or _seen.histogram):
            trace.add_clue("evaluation mode", _switched)
        histogram = list(map(operator.add, _seen.histogram, new.histogram)) or new.histogram
        _seen = new._replace(histogram=histogram, rows=[*_seen.rows, *new.rows][:_MOST_ROWS])
        _random_state = noise.random_state()
