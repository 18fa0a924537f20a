"""The compiled bases of torch.cuda.Stream and Event, rebuilt on torch's device-neutral ones."""

from __future__ import annotations

import importlib
import time
from typing import Any

import torch

from drygpu.machine import core
from drygpu.machine.cuda.bindings import bind, replace
from drygpu.machine.observe import races
from drygpu.machine.unsupported import refusing

_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_STREAMS_PER_GPU = 65  # as in csrc/core.h; those after the first 33 have high priority


def _handle(index: int, stream_id: int) -> int:
    return index * _STREAMS_PER_GPU + stream_id if stream_id else 0


class _CudaStreamBase(torch.Stream):
    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **identity: int) -> Any:
        if stream_ptr is not None:
            identity = dict(
                zip(("stream_id", "device_index", "device_type"), _from_handle(stream_ptr, -1), strict=True)
            )
        if identity:
            return super().__new__(cls, **identity)
        stream = super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)
        races.note_new_stream(stream.device_index, stream.stream_id)
        return stream

    @property
    def cuda_stream(self) -> int:
        return _handle(self.device_index, self.stream_id)

    @property
    def priority(self) -> int:
        return -1 if self.stream_id > 32 else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class _CudaEventBase(torch.Event):
    _timed: bool
    _recorded: tuple[torch.device, float] | None = None

    def __new__(cls, enable_timing: bool = False, **options: bool) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    def record(self, stream: torch.Stream) -> None:
        super().record(stream)
        self._recorded = stream.device, time.perf_counter()

    def elapsed_time(self, end: _CudaEventBase) -> float:
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded is None or end._recorded is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end._recorded[1] - self._recorded[1]) * 1000

    @property
    def device(self) -> torch.device | None:
        return self._recorded[0] if self._recorded else None

    @property
    def cuda_event(self) -> int:
        return self.event_id

    ipc_handle = from_ipc_handle = staticmethod(refusing("CUDA events shared between processes"))


def _index(index: int) -> int:
    return core.native.get_device() if index < 0 else index


def _current(index: int) -> tuple[int, int, int]:
    if index >= core.device_count():
        raise RuntimeError(f"Device index value {index} is out of index range [0, {core.device_count()})")
    return core.native.get_stream(index), _index(index), _CUDA


def _from_handle(handle: int, index: int) -> tuple[int, int, int]:
    return handle % _STREAMS_PER_GPU, _index(index), _CUDA


def _shorten_capture_check() -> None:
    """At each step torch asks the accelerator, at length, about graph capture: a tenth of a small model's step."""
    check = getattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", None)
    if check is None:
        return

    def check_if_it_matters(optimizer: torch.optim.Optimizer) -> None:
        if not torch.compiler.is_compiling() and (
            core.native.is_capturing() or optimizer.param_groups[0].get("capturable")
        ):
            check(optimizer)

    torch.optim.Optimizer._accelerator_graph_capture_health_check = check_if_it_matters


def install() -> None:
    _shorten_capture_check()
    bind(
        _CudaStreamBase=_CudaStreamBase,
        _CudaEventBase=_CudaEventBase,
        _cuda_getCurrentStream=_current,
        _cuda_getDefaultStream=lambda index: (0, *_current(index)[1:]),
        _cuda_getCurrentRawStream=lambda index: _handle(_index(index), core.native.get_stream(index)),
        _cuda_getStreamFromExternal=_from_handle,
        _cuda_setStream=lambda stream_id, device_index, device_type: core.native.set_stream(device_index, stream_id),
        _cuda_isCurrentStreamCapturing=lambda: core.native.is_capturing(),
    )
    replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=torch._C._cuda_isCurrentStreamCapturing)
    module = importlib.reload(torch.cuda.streams)
    replace(torch.cuda, Stream=module.Stream, ExternalStream=module.ExternalStream, Event=module.Event)
