"""What torch says of the CUDA runtime, cuDNN, NVTX and NVML, as a CUDA build would."""

from __future__ import annotations

import enum
import threading
from types import SimpleNamespace
from typing import Any

import torch

from drygpu.machine import core
from drygpu.machine.cuda.bindings import bind, nothing, replace, setting
from drygpu.protocol import records
from drygpu.settings import Settings

_CUDNN = (9, 10, 2)
_ranges = threading.local()


class _CudaError(enum.IntEnum):
    success = 0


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


def _memory_used(device: Any = None) -> int:
    return torch.cuda.memory_reserved(device)


def install(settings: Settings) -> None:
    torch.version.cuda = torch.version.cuda or "13.0"
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    cudart = SimpleNamespace(
        cudaError=_CudaError,
        cudaGetErrorString=lambda error: "no error",
        cudaMemGetInfo=lambda index: torch._C._accelerator_getMemoryInfo(index),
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
    bind(
        _cudart=cudart,
        _cudnn=cudnn,
        _nvtx=nvtx,
        _has_cudnn=True,
        _cuda_getCompiledVersion=lambda: major * 1000 + minor * 10,
        _cudnn_set_conv_benchmark_empty_cache=nothing,
        _cuda_get_conv_benchmark_empty_cache=lambda: True,
        _cuda_getCurrentBlasHandle=lambda: 0,
        _cuda_getCurrentSolverHandle=lambda: 0,
        _cuda_tunableop_is_enabled=lambda: False,
    )
    setting("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10)
    setting("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize", settings.model.blas_workspace)
    setting("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", 1 << 20)
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile its hot paths with NVRTC
    replace(torch.cuda.nvtx, _nvtx=nvtx)
    replace(torch.cuda, _cudart=cudart, device_memory_used=_memory_used)
    replace(
        torch.cuda, **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), _sensor)
    )

    # These two are module objects that wrap the real module, which they keep as `m`.
    backend, rnn = (getattr(module, "m", module) for module in (torch.backends.cudnn, torch.backends.cudnn.rnn))
    replace(backend, _cudnn=cudnn, _init=lambda: True, **{"__cudnn_version": cudnn.getVersionInt()})
    replace(rnn, _cudnn=cudnn)
    if type(torch.backends.cudnn).__dict__.get("benchmark_limit") is None:
        type(torch.backends.cudnn).benchmark_limit = torch.backends.ContextProp(
            torch._C._cuda_get_cudnn_benchmark_limit, torch._C._cuda_set_cudnn_benchmark_limit
        )
