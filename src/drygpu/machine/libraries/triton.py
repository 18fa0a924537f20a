"""Triton can be imported and asked about the GPU, as libraries do on import. A launch is refused by name."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from drygpu.machine import unsupported
from drygpu.machine.patch import when_imported

_FIX = "Set TRITON_INTERPRET=1 to run it in Triton's interpreter, or use the plain PyTorch path for this run."


def _properties(index: int) -> dict[str, int]:
    gpu = torch.cuda.get_device_properties(index)
    return {
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "multiprocessor_count": gpu.multi_processor_count,
        "warpSize": gpu.warp_size,
        "sm_clock_rate": gpu.clock_rate,
        "mem_clock_rate": gpu.memory_clock_rate,
        "mem_bus_width": gpu.memory_bus_width,
    }


def _patch_driver(module: Any) -> None:
    """Its helper is compiled against libcuda when it is first used. All else that the driver knows comes from torch."""
    module.CudaUtils = lambda: SimpleNamespace(
        get_device_properties=_properties,
        get_current_device=torch.cuda.current_device,
        get_device_capability=torch.cuda.get_device_capability,
        load_binary=unsupported.refusing("a compiled Triton kernel", _FIX),
    )


def _launch(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    unsupported.refuse(f"the Triton kernel {kernel.__module__}.{kernel.__name__}", _FIX)


def _patch_launch(module: Any) -> None:
    module.JITFunction.run = _launch


def install() -> None:
    when_imported("triton.backends.nvidia.driver", _patch_driver)
    when_imported("triton.runtime.jit", _patch_launch)
