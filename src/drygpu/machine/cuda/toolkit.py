"""What torch says of the CUDA runtime, cuDNN, NVTX and NVML, as a CUDA build would."""

from __future__ import annotations

import ctypes
import enum
import importlib
import itertools
import threading
from types import SimpleNamespace
from typing import Any

import torch

from drygpu.machine import core, patch
from drygpu.machine.cuda import memory, streams
from drygpu.machine.cuda.compiled import nothing, setting
from drygpu.protocol import records
from drygpu.settings import Settings

_CUDNN = (9, 10, 2)
_ranges = threading.local()
_stream_handles = itertools.count(streams.FIRST_FOREIGN_HANDLE)
_ERROR_TEXTS = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    400: "invalid resource handle",
    600: "device not ready",
    700: "an illegal memory access was encountered",
    710: "device-side assert triggered",
}


class _CudaError(enum.IntEnum):
    success = 0

    @classmethod
    def _missing_(cls, value: Any) -> _CudaError:
        """As in torch, only success has a name, and any other code is a value too."""
        error = int.__new__(cls, value)
        error._name_, error._value_ = "???", value
        return error


def _create_stream(address: int) -> None:
    ctypes.c_void_p.from_address(address).value = next(_stream_handles)


def _succeeding(action: Any = nothing) -> Any:
    def call(*args: Any) -> _CudaError:
        action(*args)
        return _CudaError.success

    return call


def _push(message: str) -> int:
    _ranges.depth = getattr(_ranges, "depth", 0) + 1
    return _ranges.depth - 1


def _pop() -> int:
    depth = getattr(_ranges, "depth", 0) - 1
    _ranges.depth = max(depth, 0)
    return depth


def _sensor(device: Any = None) -> int:
    records.write_note("A virtual GPU has no sensors: utilization, temperature, power and clock read 0.")
    return 0


def install(settings: Settings) -> None:
    patch.replace(torch.version, cuda=torch.version.cuda or "13.0")
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    cudart = SimpleNamespace(
        cudaError=_CudaError,
        cudaGetErrorString=lambda error: _ERROR_TEXTS.get(error, "unrecognized error code"),
        cudaMemGetInfo=lambda index: memory.free_and_total(settings, index),
        cudaStreamCreate=_succeeding(_create_stream),
        cudaStreamDestroy=_succeeding(),
        cudaProfilerStart=_succeeding(),
        cudaProfilerStop=_succeeding(),
        cudaHostRegister=_succeeding(lambda pointer, size, flags: core.native.pin(pointer, size)),
        cudaHostUnregister=_succeeding(lambda pointer: core.native.unpin(pointer)),
    )
    cudnn = SimpleNamespace(
        is_cuda=True,
        RNNMode=enum.IntEnum("RNNMode", "rnn_relu rnn_tanh lstm gru", start=0),
        getVersionInt=lambda: _CUDNN[0] * 10000 + _CUDNN[1] * 100 + _CUDNN[2],
        getRuntimeVersion=lambda: _CUDNN,
        getCompileVersion=lambda: _CUDNN,
    )
    nvtx = SimpleNamespace(
        rangePushA=_push,
        rangePop=_pop,
        rangeStartA=lambda message: 0,
        **dict.fromkeys(("rangeEnd", "markA", "deviceRangeStart", "deviceRangeEnd"), nothing),
    )
    patch.replace(
        torch._C,
        _cudart=cudart,
        _cudnn=cudnn,
        _nvtx=nvtx,
        _has_cudnn=True,
        _has_gds=False,
        _cuda_getCompiledVersion=lambda: major * 1000 + minor * 10,
        _cudnn_set_conv_benchmark_empty_cache=nothing,
        _cuda_get_conv_benchmark_empty_cache=lambda: True,
        _cuda_getCurrentBlasHandle=lambda: 0,
        _cuda_getCurrentSolverHandle=lambda: 0,
        _cuda_tunableop_is_enabled=lambda: False,
    )
    setting("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10)  # torch's default
    setting("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", settings.model.blas_workspace)
    setting("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 1 << 20)
    patch.replace(torch.cuda.nvtx, _nvtx=nvtx)
    patch.replace(torch.cuda, _cudart=cudart, device_memory_used=lambda device=None: torch.cuda.memory_reserved(device))
    patch.replace(
        torch.cuda, **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), _sensor)
    )

    # Each of these may be an object that wraps the real module, which it keeps as `m`.
    modules = map(importlib.import_module, ("torch.backends.cudnn", "torch.backends.cudnn.rnn"))
    backend, rnn = (getattr(module, "m", module) for module in modules)
    patch.replace(backend, _cudnn=cudnn, _init=lambda: True, **{"__cudnn_version": cudnn.getVersionInt()})
    patch.replace(rnn, _cudnn=cudnn)
    limit = torch.backends.ContextProp(
        torch._C._cuda_get_cudnn_benchmark_limit, torch._C._cuda_set_cudnn_benchmark_limit
    )
    patch.replace(type(torch.backends.cudnn), benchmark_limit=limit)
