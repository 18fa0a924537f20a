"""torch.cuda.memory, over the core's ledger."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch

from drygpu.gpu_models import GIB
from drygpu.machine import core, patch
from drygpu.machine.cuda.compiled import nothing, setting
from drygpu.protocol import records
from drygpu.settings import Settings

# In the order in which the core writes them.
_COUNTS = ("num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free")
_STATISTICS = """allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes
    inactive_split_bytes requested_bytes""".split()
_POOLS = ("all", "small_pool", "large_pool")
_FIGURES = ("current", "peak", "allocated", "freed")
_RawStatistics = ctypes.c_int64 * (len(_COUNTS) + len(_STATISTICS) * len(_POOLS) * len(_FIGURES))

_raw_blocks: dict[int, torch.Tensor] = {}


def _raw_alloc(size: int, stream: int) -> int:
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def _raw_delete(pointer: int) -> None:
    if _raw_blocks.pop(pointer, None) is None:
        raise RuntimeError(f"invalid device pointer: {pointer:#x}")


def _host_statistics() -> dict[str, Any]:
    records.write_note("Statistics of pinned host memory are empty.")
    return {}


def _statistics(index: int) -> dict[str, Any]:
    raw = _RawStatistics()
    core.native.memory_stats(index, raw)
    values = iter(raw)
    return {
        **{name: next(values) for name in _COUNTS},
        **{name: {pool: {figure: next(values) for figure in _FIGURES} for pool in _POOLS} for name in _STATISTICS},
        **{name: dict.fromkeys(_FIGURES, 0) for name in ("oversize_allocations", "oversize_segments")},
        "max_split_size": -1,
        "num_sync_all_streams": 0,
        "num_oom_rejections": 0,
    }


def free_and_total(settings: Settings, index: int) -> tuple[int, int]:
    """Libraries size themselves by a GPU's free memory, and that memory is really the host's.

    So unless `--memory` says otherwise, a GPU looks as if another tenant held the part that the host could not supply.
    A quarter of the host leaves room for two GPUs and for the processes themselves.
    """
    free, total = core.native.free_memory(index), settings.capacity
    offered = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    if settings.memory or settings.shapes_only or offered >= total:
        return free, total
    records.write_note(
        f"mem_get_info offered at most {offered / GIB:.1f} GiB of each GPU, "
        "a quarter of this machine's memory. With --memory it offers all."
    )
    return max(free - (total - offered), 0), total


def install(settings: Settings) -> None:
    patch.replace(
        torch._C,
        _accelerator_getMemoryInfo=lambda index: free_and_total(settings, index),
        _cuda_memoryStats=_statistics,
        _cuda_resetPeakMemoryStats=lambda index: core.native.reset_peak_stats(index),
        _cuda_resetAccumulatedMemoryStats=lambda index: core.native.reset_accumulated_stats(index),
        _cuda_emptyCache=lambda: core.native.empty_cache(),
        _cuda_clearCublasWorkspaces=lambda: core.native.free_blas_workspaces(),
        _cuda_getMemoryFraction=lambda index: core.native.get_memory_fraction(index),
        _cuda_setMemoryFraction=lambda fraction, index: core.native.set_memory_fraction(fraction, index),
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_cudaCachingAllocator_raw_alloc=_raw_alloc,
        _cuda_cudaCachingAllocator_raw_delete=_raw_delete,
        _cuda_hostMemoryStats=_host_statistics,
        _cuda_resetPeakHostMemoryStats=nothing,
        _cuda_resetAccumulatedHostMemoryStats=nothing,
        _host_emptyCache=nothing,
        _accelerator_emptyHostCache=nothing,
    )
    setting("_cuda_cudaCachingAllocator_is_enabled", "_cuda_cudaCachingAllocator_enable", True)
    setting("_cuda_getMemoryMetadata", "_cuda_setMemoryMetadata", "")
