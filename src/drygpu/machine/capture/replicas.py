"""What happens inside DataParallel's replicas, which are thrown away after every call."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine.capture import history, notes
from drygpu.machine.capture.watch import frames_from, never_compile, watch
from drygpu.usercode import is_user_file

_MODULE_FILE = nn.modules.module.__file__


class NoParameters(dict[str, Any]):
    """A replica's table of parameters, which PyTorch leaves empty. This one notices who reads it."""

    original = 0  # the id of the module that was replicated

    def items(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _listing(sys._getframe(1))
        return super().items()


def install() -> None:
    watch(nn.Module, "_replicate_for_data_parallel", after=_replicated)
    watch(nn.DataParallel, "scatter", after=_scattered)
    never_compile(NoParameters.items)


def _replicated(caller: FrameType, replica: nn.Module, module: nn.Module) -> None:
    table = replica.__dict__["_parameters"] = NoParameters()
    table.original = id(module)


def original(replica: nn.Module) -> Any:
    return history.subject(getattr(replica.__dict__.get("_parameters"), "original", 0))


def _listing(frame: FrameType | None) -> None:
    entered = None
    while frame is not None and frame.f_code.co_filename == _MODULE_FILE:
        entered, frame = frame.f_code.co_name, frame.f_back
    if entered in ("parameters", "named_parameters") and frame and is_user_file(frame.f_code.co_filename):
        site = history.user_site(frame)
        if notes.is_new("replica-listing", site):
            notes.write_with_source("replica-listing", [frame.f_code.co_filename], site=site)


def assigning(caller: FrameType, replica: nn.Module, name: str, value: Any) -> None:
    file = caller.f_code.co_filename
    if not is_user_file(file) or not notes.is_new("replica-write", file, caller.f_lineno, name):
        return
    if value is replica.__dict__.get(name, replica._buffers.get(name, caller)):
        return  # `self.buffer += 1` works in place, and the first replica shares its buffers with the original
    running = [frame.f_code.co_name for frame in frames_from(caller) if is_user_file(frame.f_code.co_filename)]
    fields = {"module": type(replica).__name__, "attribute": name, "running": running}
    notes.write_with_source("replica-write", [file], site=(file, caller.f_lineno), **fields)


def _scattered(caller: FrameType, result: Any, wrapper: nn.Module, inputs: Any, keywords: Any, *rest: Any) -> None:
    """Note the arguments as they were before the split."""
    arguments = [*enumerate(inputs), *(keywords or {}).items()]
    shapes = [(name, _shape(value)) for name, value in arguments]
    history.of(wrapper, caller).events["split"] = history.entry(caller, arguments=shapes, parts=len(result[0]))


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, tuple | list) and value:
        value = value[0]
    return tuple(value.shape) if type(value) is torch.Tensor else None
