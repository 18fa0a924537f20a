"""Counting, choosing and describing GPUs, with CUDA's lazy start and its rule about forks."""

from __future__ import annotations

import os
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from drygpu.machine import core, patch
from drygpu.machine.cuda.compiled import nothing
from drygpu.machine.libraries import gpu_status
from drygpu.protocol import records
from drygpu.protocol.events import UsedGpu
from drygpu.settings import Settings

_NO_DRIVER = (
    "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver from "
    "http://www.nvidia.com/Download/index.aspx"
)


class _Uuid(uuid.UUID):
    """torch's own class for a UUID gives its `bytes` as a list."""

    @property
    def bytes(self) -> Any:
        return list(self.int.to_bytes(16, "big"))


@dataclass(frozen=True, repr=False)
class _CudaDeviceProperties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    uuid: _Uuid
    pci_bus_id: int
    gcnArchName: str
    L2_cache_size: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name='{self.name}', major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory >> 20}MB, multi_processor_count={self.multi_processor_count}, "
            f"uuid={self.uuid}, pci_bus_id={self.pci_bus_id}, pci_device_id=0, pci_domain_id=0, "
            f"L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def _set_device(index: int) -> None:
    torch.cuda._lazy_init()
    core.native.set_device(index)


def _get_device() -> int:
    torch.cuda._lazy_init()
    return core.native.get_device()


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = _get_device()
    core.native.set_device(index)
    return previous


def _set_sync_debug_mode(mode: int) -> None:
    if mode not in (0, 1, 2):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    core.native.set_sync_debug_mode(mode)


def _keep_generators(*generators: torch.Generator) -> None:
    patch.replace(torch.cuda, default_generators=generators)


def _report_use(index: int) -> None:
    records.write(UsedGpu(core.physical_index(index)))


def _avoid_parents_threads() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits forever.

    A real GPU's kernels do not use them, but a virtual one's do. So a child gets one thread if it or its parent
    uses a GPU.
    """
    torch.set_num_threads(1)


def install(settings: Settings) -> None:
    model = settings.model
    first_process = os.getpid()

    def start() -> None:
        if not core.device_count():
            raise RuntimeError("No CUDA GPUs are available" if settings.gpus else _NO_DRIVER)
        core.native.start()
        if os.getpid() != first_process:
            _avoid_parents_threads()
        os.register_at_fork(after_in_child=_avoid_parents_threads)

    def properties(index: int) -> _CudaDeviceProperties:
        physical = core.physical_index(index)
        return _CudaDeviceProperties(
            name=model.name,
            major=model.capability[0],
            minor=model.capability[1],
            total_memory=settings.capacity,
            multi_processor_count=model.multiprocessors,
            uuid=_Uuid(gpu_status.uuid_of(settings.node, physical).removeprefix("GPU-")),
            pci_bus_id=physical + 1,
            gcnArchName=model.name,
            L2_cache_size=model.l2_cache,
            max_threads_per_multi_processor=model.multiprocessor.threads,
            shared_memory_per_block_optin=model.multiprocessor.shared_memory_per_block,
            shared_memory_per_multiprocessor=model.multiprocessor.shared_memory,
            clock_rate=model.clock_mhz * 1000,
            memory_clock_rate=model.memory_clock_mhz * 1000,
            memory_bus_width=model.memory_bus_bits,
        )

    core.answers("default_generators")(_keep_generators)
    core.on_first_use(_report_use)
    patch.replace(
        torch._C,
        _has_cuda=True,
        _has_mps=False,  # the core hides a Mac's own GPU, and torch.manual_seed must not ask for its generator
        _CUuuid=_Uuid,
        _cuda_init=start,
        _cuda_isInBadFork=lambda: core.native.in_bad_fork(),
        _cuda_getDeviceCount=core.device_count,
        _cuda_getDevice=_get_device,
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=lambda index: _exchange_device(index),
        _cuda_hasPrimaryContext=lambda index: core.native.is_used(index),
        _cuda_canDeviceAccessPeer=lambda device, peer: device != peer,
        _cuda_getArchFlags=lambda: "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100",
        _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(_get_device()),
        _cuda_sleep=nothing,
        _cuda_ipc_collect=nothing,
        _cuda_get_sync_debug_mode=lambda: core.native.get_sync_debug_mode(),
        _cuda_set_sync_debug_mode=_set_sync_debug_mode,
        _CudaDeviceProperties=_CudaDeviceProperties,
    )
    patch.add(torch.cuda, _get_device_properties=properties)  # a CUDA wheel sets it at its first use
    patch.replace(
        torch.cuda,
        _is_in_bad_fork=torch._C._cuda_isInBadFork,
        _exchange_device=torch._C._cuda_exchangeDevice,
        _maybe_exchange_device=torch._C._cuda_maybeExchangeDevice,
        _CudaDeviceProperties=_CudaDeviceProperties,
        _cached_device_count=None,
        _device_count_nvml=lambda: core.native.device_count(False),
        _raw_device_count_nvml=lambda: settings.gpus,
        _raw_device_uuid_nvml=lambda: [gpu_status.uuid_of(settings.node, index) for index in range(settings.gpus)],
    )
