"""Gives `torch._C` the members that this release's CUDA wheel has, and no others, since libraries test for them.

Each raises `Unsupported` when it is called, unless another file of this package replaces it.
"""

from __future__ import annotations

from typing import Any

import torch

from drygpu.machine import compat, patch
from drygpu.machine.unsupported import refusing

_DRIVER_PREFIXES = ("_cuda_", "_nccl_", "_gds_")  # of the functions that would reach the driver

# What the CUDA wheel of every supported release has, and its CPU wheel may lack. compat.py lists the rest.
_IN_EVERY_RELEASE = """
    _CUDAPluggableAllocator _CUuuid _CudaDeviceProperties _broadcast _broadcast_coalesced _broadcast_out
    _construct_CUDA_Tensor_From_Storage_And_Metadata _cuda_CUDAAllocator _cuda_CUDAAllocator_AllocatorState
    _cuda_attach_out_of_memory_observer _cuda_beginAllocateCurrentStreamToPool _cuda_beginAllocateToPool
    _cuda_canDeviceAccessPeer _cuda_changeCurrentAllocator _cuda_checkPoolLiveAllocations _cuda_clearCublasWorkspaces
    _cuda_cudaCachingAllocator_enable _cuda_cudaCachingAllocator_raw_alloc _cuda_cudaCachingAllocator_raw_delete
    _cuda_cudaHostAllocator _cuda_customAllocator _cuda_emptyCache _cuda_exchangeDevice _cuda_getAllocator
    _cuda_getAllocatorBackend _cuda_getArchFlags _cuda_getCheckpointState _cuda_getCompiledVersion
    _cuda_getCurrentBlasHandle _cuda_getCurrentRawStream _cuda_getCurrentStream _cuda_getDefaultStream _cuda_getDevice
    _cuda_getDeviceCount _cuda_getMemoryFraction _cuda_get_conv_benchmark_empty_cache _cuda_get_cudnn_benchmark_limit
    _cuda_get_sync_debug_mode _cuda_hasPrimaryContext _cuda_init _cuda_ipc_collect _cuda_isCurrentStreamCapturing
    _cuda_isHistoryEnabled _cuda_isInBadFork _cuda_jiterator_compile_and_launch_kernel _cuda_maybeExchangeDevice
    _cuda_memorySnapshot _cuda_memoryStats _cuda_record_memory_history _cuda_record_memory_history_legacy
    _cuda_record_untuned_enable _cuda_record_untuned_is_enabled _cuda_releasePool _cuda_resetAccumulatedMemoryStats
    _cuda_resetPeakMemoryStats _cuda_setCheckpointPoolState _cuda_setDevice _cuda_setMemoryFraction _cuda_setStream
    _cuda_set_cudnn_benchmark_limit _cuda_set_sync_debug_mode _cuda_sleep _cuda_synchronize _cuda_tunableop_enable
    _cuda_tunableop_get_filename _cuda_tunableop_get_max_tuning_duration _cuda_tunableop_get_max_tuning_iterations
    _cuda_tunableop_get_results _cuda_tunableop_get_validators _cuda_tunableop_is_enabled _cuda_tunableop_read_file
    _cuda_tunableop_set_filename _cuda_tunableop_set_max_tuning_duration _cuda_tunableop_set_max_tuning_iterations
    _cuda_tunableop_tuning_enable _cuda_tunableop_tuning_is_enabled _cudart _cudnn _cudnn_set_conv_benchmark_empty_cache
    _cusparselt _free_And_Remove_DeleterFn _gather _gather_out _gds_deregister_buffer _gds_deregister_handle
    _gds_load_storage _gds_register_buffer _gds_register_handle _gds_save_storage _has_Standard_Deleter _host_emptyCache
    _nccl_all_gather _nccl_all_reduce _nccl_broadcast _nccl_init_rank _nccl_reduce _nccl_reduce_scatter _nccl_unique_id
    _nccl_version _nccl_version_suffix _nvtx _rocm_is_backward_pass _scatter _scatter_out _set_storage_access_error_msg
    _set_storage_data_ptr_access_error_msg _tensors_data_ptrs_at_indices_equal
""".split()


def cuda_wheel_names() -> list[str]:
    return _IN_EVERY_RELEASE + compat.cuda_wheel_names()


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a call that has no visible effect on a virtual GPU."""


def setting(getter: str, setter: str, initial: Any) -> None:
    """Replace a getter and a setter of `torch._C` with a pair that only stores the value."""
    held = [initial]
    patch.replace(torch._C, **{getter: lambda: held[0], setter: lambda value: held.__setitem__(0, value)})


def install() -> None:
    members = vars(torch._C)
    present = [name for name in members if name.startswith(_DRIVER_PREFIXES) and not isinstance(members[name], type)]
    patch.replace(torch._C, **{name: refusing(f"torch._C.{name}") for name in present})
    if not torch._C._has_cuda:
        absent = [name for name in cuda_wheel_names() if name not in members]
        patch.add(torch._C, **{name: refusing(f"torch._C.{name}") for name in absent})
