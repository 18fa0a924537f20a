"""The compiled bases of torch.cuda.Stream and Event, rebuilt on torch's device-neutral ones."""

from __future__ import annotations

import importlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import compat, core, patch
from drygpu.settings import MAX_GPUS

_CUDA = int(torch._C._autograd.DeviceType.CUDA)

# A GPU's streams by id, as in csrc/core.h: the default one, a pool for each priority, and those made outside torch.
_PRIORITIES, _STREAMS_PER_POOL, _EXTERNAL_STREAMS = 4, 32, 64
_FIRST_EXTERNAL = 1 + _PRIORITIES * _STREAMS_PER_POOL
_STREAMS_PER_GPU = _FIRST_EXTERNAL + _EXTERNAL_STREAMS

# The handle of one of torch's streams is its number among all GPUs' streams. Any larger handle was made elsewhere.
FIRST_FOREIGN_HANDLE = MAX_GPUS * _STREAMS_PER_GPU
_foreign_handles: dict[tuple[int, int], int] = {}  # by GPU and id
_external_ids = itertools.cycle(range(_FIRST_EXTERNAL, _STREAMS_PER_GPU))

# Each is called with the device and the id of a stream that is made.
creation_listeners: list[Callable[[int, int], None]] = []


def _handle(index: int, stream_id: int) -> int:
    return _foreign_handles.get((index, stream_id), index * _STREAMS_PER_GPU + stream_id) if stream_id else 0


class _CudaStreamBase(torch.Stream):
    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **identity: int) -> Any:
        if stream_ptr and priority:
            raise RuntimeError("Priority was explicitly set for a external stream")
        if stream_ptr is not None:
            identity = dict(
                zip(("stream_id", "device_index", "device_type"), _from_handle(stream_ptr, -1), strict=True)
            )
        if identity:
            return super().__new__(cls, **identity)
        stream = super().__new__(cls, torch.device("cuda", torch.cuda.current_device()), priority=priority)
        for listener in creation_listeners:
            listener(stream.device_index, stream.stream_id)
        return stream

    @property
    def cuda_stream(self) -> int:
        return _handle(self.device_index, self.stream_id)

    @property
    def priority(self) -> int:
        return -((self.stream_id - 1) // _STREAMS_PER_POOL) if 0 < self.stream_id < _FIRST_EXTERNAL else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 1 - _PRIORITIES


class _CudaEventBase(torch.Event):
    _timed: bool
    _device: torch.device | None = None  # where it was recorded
    _time: float

    def __new__(cls, enable_timing: bool = False, **options: bool) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    def record(self, stream: torch.Stream) -> None:
        super().record(stream)
        self._device, self._time = stream.device, time.perf_counter()

    def elapsed_time(self, end: _CudaEventBase) -> float:
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._device is None or end._device is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self._device != end._device:
            raise compat.cuda_error("invalid resource handle")
        return (end._time - self._time) * 1000

    @property
    def device(self) -> torch.device | None:
        return self._device

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def ipc_handle(self) -> bytes:
        """Work has finished by the time that an event is recorded, so the handle need not carry anything."""
        return bytes(64)

    @classmethod
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Any:
        return cls(interprocess=True)


def _index(index: int) -> int:
    return core.native.get_device() if index < 0 else index


def _current(index: int) -> tuple[int, int, int]:
    if index >= core.device_count():
        raise RuntimeError(f"Device index value {index} is out of index range [0, {core.device_count()})")
    return core.native.get_stream(index), _index(index), _CUDA


def _from_handle(handle: int, index: int) -> tuple[int, int, int]:
    index = _index(index)
    if handle < FIRST_FOREIGN_HANDLE:
        return handle % _STREAMS_PER_GPU, index, _CUDA
    known = (stream_id for (gpu, stream_id), each in _foreign_handles.items() if (gpu, each) == (index, handle))
    stream_id = next(known, None) or next(_external_ids)
    _foreign_handles[index, stream_id] = handle
    return stream_id, index, _CUDA


def _only_around_graphs(check: Any) -> Any:
    """Skip the optimizer's check on graph capture where it cannot fail. It costs a tenth of a small model's step."""

    def check_around_graphs(optimizer: torch.optim.Optimizer) -> None:
        if not torch.compiler.is_compiling() and (
            core.native.is_capturing() or optimizer.param_groups[0].get("capturable")
        ):
            check(optimizer)

    return check_around_graphs


def install() -> None:
    patch.wrap(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", _only_around_graphs)
    patch.replace(
        torch._C,
        _CudaStreamBase=_CudaStreamBase,
        _CudaEventBase=_CudaEventBase,
        _cuda_getCurrentStream=_current,
        _cuda_getDefaultStream=lambda index: (0, *_current(index)[1:]),
        _cuda_getCurrentRawStream=lambda index: _handle(_index(index), core.native.get_stream(index)),
        _cuda_getStreamFromExternal=_from_handle,
        _cuda_setStream=lambda stream_id, device_index, device_type: core.native.set_stream(device_index, stream_id),
        _cuda_isCurrentStreamCapturing=lambda: core.native.is_capturing(),
    )
    patch.replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=torch._C._cuda_isCurrentStreamCapturing)
    module = importlib.reload(torch.cuda.streams)
    patch.replace(torch.cuda, Stream=module.Stream, ExternalStream=module.ExternalStream, Event=module.Event)
