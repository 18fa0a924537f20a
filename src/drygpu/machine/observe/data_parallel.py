"""What happens inside DataParallel's replicas, which are thrown away after every call."""

from __future__ import annotations

import sys
import threading
import types
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import patch
from drygpu.machine.observe import history, sources, tensors
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Split
from drygpu.usercode import frames_from, is_user_file

_MODULE_FILE = nn.modules.module.__file__
_latest = threading.local()  # the split that this thread's next replicas are for


class NoParameters(dict[str, nn.Parameter]):
    """A replica's table of parameters, which PyTorch leaves empty. This one notices who reads it."""

    original = 0  # the id of the module that was replicated

    def items(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _listing(sys._getframe(1))
        return super().items()


def install() -> None:
    patch.observe(nn.Module, "_replicate_for_data_parallel", after=_replicated)
    patch.observe(nn.DataParallel, "scatter", after=_scattered)
    patch.never_compile(NoParameters.items)


def _replicated(caller: FrameType, replica: nn.Module, module: nn.Module) -> None:
    table = replica.__dict__["_parameters"] = NoParameters()
    table.original = id(module)
    latest = getattr(_latest, "split", None)
    if isinstance(module, nn.RNNBase) and not module.batch_first and latest and records.is_new("rnn", id(module)):
        _watch_first_input(replica, module, *latest)


def original(replica: nn.Module) -> Any:
    return history.subject(getattr(replica.__dict__.get("_parameters"), "original", 0))


def _listing(frame: FrameType | None) -> None:
    entered = None
    while frame is not None and frame.f_code.co_filename == _MODULE_FILE:
        entered, frame = frame.f_code.co_name, frame.f_back
    if entered in ("parameters", "named_parameters") and frame and is_user_file(frame.f_code.co_filename):
        site = history.user_site(frame)
        if records.is_new("replica-listing", site):
            records.write(seen.ReplicaListing(site, sources.texts([frame.f_code.co_filename])))


def assigning(caller: FrameType, replica: nn.Module, name: str, value: Any) -> None:
    file = caller.f_code.co_filename
    if not is_user_file(file) or not records.is_new("replica-write", file, caller.f_lineno, name):
        return
    if value is replica.__dict__.get(name, replica._buffers.get(name, caller)):
        return  # `self.buffer += 1` works in place, and the first replica shares its buffers with the original
    running = [frame.f_code.co_name for frame in frames_from(caller) if is_user_file(frame.f_code.co_filename)]
    is_state = name in replica._buffers or name in replica.__dict__.get("_former_parameters", ())
    site, module = Site(file, caller.f_lineno), type(replica).__name__
    records.write(seen.ReplicaWrite(site, module, name, is_state, running, sources.texts([file])))


def _scattered(caller: FrameType, result: Any, wrapper: nn.Module, inputs: Any, keywords: Any, *rest: Any) -> None:
    """Note the arguments as they were before the split."""
    arguments = [*enumerate(inputs), *(keywords or {}).items()]
    given = {name: _tensor_of(value) for name, value in arguments}
    shapes = {name: None if tensor is None else tuple(tensor.shape) for name, tensor in given.items()}
    differ = len({shape[wrapper.dim :][:1] for shape in shapes.values() if shape}) > 1
    origins = {name: tensors.describe(each).origin for name, each in given.items() if differ and each is not None}
    lists = [len(value) for _, value in arguments if isinstance(value, list | tuple)]
    known = history.of(wrapper, caller)
    known.split = split = Split(
        history.user_site(caller), shapes, origins, lists, len(result[0]), len(wrapper.device_ids)
    )
    _latest.split = (split, known.made[:1]) if wrapper.dim == 0 else None


def _tensor_of(value: Any) -> torch.Tensor | None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list) and value:
        value = value[0]
    return value if isinstance(value, torch.Tensor) else None


def _watch_first_input(replica: nn.Module, rnn: nn.Module, split: Split, wrapped: list[Site]) -> None:
    """An RNN that takes the sequence first runs happily on half of each sequence. Compare its input with the split."""

    def compare(caller: FrameType, sequence: torch.Tensor, *rest: Any) -> None:
        for shape in split.shapes.values():
            if shape and len(shape) > 1 and sequence.dim() == 3:
                piece = -(-shape[0] // split.parts)
                if piece != shape[1] and tuple(sequence.shape[:2]) == (piece, shape[1]):
                    records.write(seen.SequenceSplit(next(iter(wrapped), split.site), shape))
                return

    methods = types.SimpleNamespace(check_input=rnn.check_input)  # the original's, so that no cycle holds the replica
    patch.observe(methods, "check_input", before=compare)
    replica.__dict__["check_input"] = methods.check_input
