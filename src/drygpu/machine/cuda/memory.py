"""torch.cuda.memory, over the core's ledger."""

from __future__ import annotations

from typing import Any

import torch

from drygpu.machine import core
from drygpu.machine.cuda.bindings import bind, nothing, setting
from drygpu.protocol import records

_raw_blocks: dict[int, torch.Tensor] = {}


def _set_fraction(fraction: float, index: int) -> None:
    core.native.set_memory_fraction(fraction, index)


def _raw_alloc(size: int, stream: int) -> int:
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def _raw_delete(pointer: int) -> None:
    if _raw_blocks.pop(pointer, None) is None:
        raise RuntimeError(f"invalid device pointer: {pointer:#x}")


def _snapshot(*args: Any) -> dict[str, Any]:
    records.write_note("Memory snapshots and allocation history are empty; the memory statistics are kept.")
    traces: list[list[Any]] = [[] for _ in range(core.device_count())]
    return {"segments": [], "device_traces": traces, "allocator_settings": {}, "external_annotations": []}


def _host_statistics() -> dict[str, Any]:
    records.write_note("Statistics of pinned host memory are empty.")
    return {}


def _empty_cache() -> None:
    torch._C._accelerator_emptyCache()


def install() -> None:
    compiled = torch._C
    bind(
        _cuda_memoryStats=lambda index: {"num_oom_rejections": 0, **compiled._accelerator_getDeviceStats(index)},
        _cuda_resetPeakMemoryStats=lambda index: compiled._accelerator_resetPeakStats(index),
        _cuda_resetAccumulatedMemoryStats=lambda index: compiled._accelerator_resetAccumulatedStats(index),
        _cuda_emptyCache=_empty_cache,
        _cuda_clearCublasWorkspaces=lambda: core.native.free_blas_workspaces(),
        _cuda_getMemoryFraction=lambda index: core.native.get_memory_fraction(index),
        _cuda_setMemoryFraction=_set_fraction,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_cudaCachingAllocator_raw_alloc=_raw_alloc,
        _cuda_cudaCachingAllocator_raw_delete=_raw_delete,
        _cuda_memorySnapshot=_snapshot,
        _cuda_record_memory_history=nothing,
        _cuda_record_memory_history_legacy=nothing,
        _cuda_attach_out_of_memory_observer=nothing,
        _cuda_isHistoryEnabled=lambda: False,
        _cuda_hostMemoryStats=_host_statistics,
        _cuda_resetPeakHostMemoryStats=nothing,
        _cuda_resetAccumulatedHostMemoryStats=nothing,
        _host_emptyCache=nothing,
        _accelerator_emptyHostCache=nothing,
    )
    setting("_cuda_cudaCachingAllocator_is_enabled", "_cuda_cudaCachingAllocator_enable", True)
    setting("_cuda_getMemoryMetadata", "_cuda_setMemoryMetadata", "")
