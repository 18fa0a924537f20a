"""nvidia-smi and NVML agree with torch about the GPUs and their memory. The program sees only the second of two."""

import importlib.util
import os
import subprocess
import sys

import pytest

if has_pynvml := importlib.util.find_spec("pynvml"):  # before torch, as in a program that picks its GPU first
    import pynvml

    with pytest.raises(pynvml.NVMLError_Uninitialized):
        pynvml.nvmlDeviceGetCount()
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(1)).used == 0
    assert "torch" not in sys.modules

import torch


def smi(*words):
    return subprocess.check_output(["nvidia-smi", *words], text=True).splitlines()


held = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
gpu = torch.cuda.get_device_properties(0)
total = gpu.total_memory >> 20
assert smi("-L")[1] == f"GPU 1: {gpu.name} (UUID: GPU-{gpu.uuid})"
assert smi("--query-gpu=index,memory.used,memory.free", "--format=csv") == [
    "index, memory.used [MiB], memory.free [MiB]",
    f"0, 0 MiB, {total} MiB",
    f"1, 64 MiB, {total - 64} MiB",
]
assert smi("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits") == [f"{os.getpid()}, 64"]
table = smi("-i", "1")
assert any(f"64MiB / {total:>6}MiB" in line for line in table) and {len(line) for line in table[1:] if line} == {91}

if has_pynvml:
    handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
    assert (pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetIndex(handle)) == (2, 1)
    assert pynvml.nvmlDeviceGetName(handle) == gpu.name and pynvml.nvmlDeviceGetPciInfo(handle).bus == gpu.pci_bus_id
    assert pynvml.nvmlDeviceGetCudaComputeCapability(handle) == (gpu.major, gpu.minor)
    assert pynvml.nvmlDeviceGetUtilizationRates(handle).gpu == 0
    [process] = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    assert (process.pid, process.usedGpuMemory) == (os.getpid(), 64 << 20)
    del held
    torch.cuda.empty_cache()
    assert pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).free == gpu.total_memory
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetHandleByIndex(2)
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetFanSpeed(handle)
print("finished")
