"""NVML for the virtual GPUs. pynvml runs as it is, over Python functions in the place of NVIDIA's library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from drygpu.machine.libraries import gpu_status
from drygpu.machine.libraries.gpu_status import Gpu
from drygpu.protocol import records
from drygpu.settings import Settings

# NVML's return codes.
_SUCCESS, _UNINITIALIZED, _INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _TOO_SMALL, _NO_DRIVER = 0, 1, 2, 3, 6, 7, 9

before_answering: list[Callable[[], None]] = []  # nvml.py adds a function that publishes this process's memory


class _Library:
    """Each method is the C function of that name, less `nvml` and its version. Results go into the arguments."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._users = settings, 0

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix("nvml").partition("_v")[0]

        def call(*arguments: Any) -> int:
            if not self._users and not name.startswith("Init"):
                return _UNINITIALIZED
            if name not in vars(_Library):
                records.write_note(f"NVML's {symbol} answered that a virtual GPU does not support it.")
                return _NOT_SUPPORTED
            return getattr(self, name)(*(getattr(each, "_obj", each) for each in arguments)) or _SUCCESS  # from byref

        return call

    def _gpus(self) -> list[Gpu]:
        for publish in before_answering:
            publish()
        return gpu_status.gpus(self._settings)

    def _gpu(self, handle: Any) -> Gpu:
        return self._gpus()[ctypes.c_void_p.from_buffer(handle).value - 1]  # type: ignore[operator]

    def _find(self, handle: Any, matches: Callable[[Gpu], bool], failure: int) -> int:
        for gpu in filter(matches, self._gpus()):
            ctypes.c_void_p.from_buffer(handle).value = gpu.index + 1  # never a null pointer
            return _SUCCESS
        return failure

    def Init(self, *flags: Any) -> int:
        if not self._settings.gpus:
            return _NO_DRIVER
        records.write_note("NVML was drygpu's stand-in. Memory in use is what PyTorch has reserved; sensors read 0.")
        self._users += 1
        return _SUCCESS

    InitWithFlags = Init

    def Shutdown(self) -> None:
        self._users -= 1

    def SystemGetDriverVersion(self, text: Any, size: Any) -> None:
        text.value = gpu_status.DRIVER_VERSION.encode()

    def SystemGetCudaDriverVersion(self, number: Any) -> None:
        number.value = 1000 * gpu_status.CUDA_VERSION[0] + 10 * gpu_status.CUDA_VERSION[1]

    def DeviceGetCount(self, count: Any) -> None:
        count.value = self._settings.gpus

    def DeviceGetHandleByIndex(self, index: Any, handle: Any) -> int:
        return self._find(handle, lambda gpu: gpu.index == index.value, _INVALID_ARGUMENT)

    def DeviceGetHandleByUUID(self, uuid: Any, handle: Any) -> int:
        return self._find(handle, lambda gpu: gpu.uuid.encode() == uuid.value, _NOT_FOUND)

    def DeviceGetHandleByPciBusId(self, bus: Any, handle: Any) -> int:
        return self._find(handle, lambda gpu: gpu.bus_id.encode().endswith(bus.value.upper()), _NOT_FOUND)

    def DeviceGetIndex(self, handle: Any, index: Any) -> None:
        index.value = self._gpu(handle).index

    DeviceGetMinorNumber = DeviceGetIndex

    def DeviceGetName(self, handle: Any, text: Any, size: Any) -> None:
        text.value = self._gpu(handle).name.encode()

    def DeviceGetUUID(self, handle: Any, text: Any, size: Any) -> None:
        text.value = self._gpu(handle).uuid.encode()

    def DeviceGetPciInfo(self, handle: Any, info: Any) -> None:
        gpu = self._gpu(handle)
        info.busId, info.bus = gpu.bus_id, gpu.index + 1

    def DeviceGetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major.value, minor.value = self._settings.model.capability

    def DeviceGetMemoryInfo(self, handle: Any, memory: Any) -> None:
        gpu = self._gpu(handle)
        memory.total, memory.used, memory.free = gpu.total, gpu.used, gpu.total - gpu.used

    def DeviceGetComputeRunningProcesses(self, handle: Any, count: Any, entries: Any) -> int:
        processes, room = self._gpu(handle).processes, count.value
        count.value = len(processes)
        if room < len(processes):
            return _TOO_SMALL
        for position, (pid, size) in enumerate(processes.items()):
            entries[position].pid, entries[position].usedGpuMemory = pid, size
        return _SUCCESS

    def _zero(self, *arguments: Any) -> None:
        """Report 0. pynvml passes a result that is zero already, so nothing need be written."""

    DeviceGetUtilizationRates = DeviceGetTemperature = DeviceGetTemperatureV = DeviceGetPowerUsage = _zero
    DeviceGetClockInfo = DeviceGetGraphicsRunningProcesses = DeviceGetTotalEnergyConsumption = _zero


@functools.cache
def of(settings: Settings) -> _Library:
    """One for each process, so that an `nvmlInit()` from before `import torch` still counts after it."""
    return _Library(settings)
