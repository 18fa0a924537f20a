"""bitsandbytes has a PyTorch kernel beside each CUDA kernel. Those run, and its compiled library is left out."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import core, patch, unsupported
from drygpu.protocol import records

_NOTE = "bitsandbytes ran its own PyTorch kernels in the place of its CUDA kernels."


def _replace_library(module: Any) -> None:
    """Without its library, bitsandbytes also leaves out the compiled CPU kernels, which pack and round differently."""
    if not hasattr(module, "ErrorHandlerMockBNBNativeLibrary"):
        return  # an old release without PyTorch kernels, whose calls are refused as compiled CUDA code

    class Absent(module.ErrorHandlerMockBNBNativeLibrary):  # type: ignore[name-defined]
        def __getattr__(self, name: str) -> Any:
            return unsupported.refusing(f"{name} of bitsandbytes, which is compiled CUDA code")

        def has_avx512bf16_cpu(self) -> bool:
            return False

    patch.replace(module, lib=Absent("drygpu runs the PyTorch kernels."))
    patch.when_imported("bitsandbytes.backends.cuda.ops", _use_pytorch_kernels)  # the last of its backends


def _into_last_argument(op: Callable[..., torch.Tensor], *arguments: Any) -> None:
    *inputs, out = arguments
    out.copy_(op(*inputs).view_as(out))


def _paged(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> torch.Tensor:
    """Managed memory, which PyTorch takes for a CPU tensor and does not count."""
    count = math.prod(shape)
    memory = torch.empty(count * dtype.itemsize // 4 + 1, dtype=torch.float32, device="cpu")  # only floats are hollow
    tensor = memory.view(dtype)[:count].view(shape)
    tensor.is_paged, tensor.page_deviceid = True, device.index if device else 0
    return tensor


def _use_pytorch_kernels(cuda_kernels: Any) -> None:
    from drygpu.machine.libraries import extensions, gpu_operators

    records.write_note(_NOTE)
    kernels = sys.modules["bitsandbytes.backends.default.ops"]
    for name, function in list(vars(kernels).items()):  # some are compiled, which would take seconds for each shape
        if getattr(function, "__module__", None) == kernels.__name__ and not hasattr(function, "cache_clear"):
            patch.replace(kernels, **{name: getattr(function, "__wrapped__", function)})
    library = core.library("bitsandbytes")
    for op in torch._C._dispatch_get_all_op_names():
        if not op.startswith("bitsandbytes::") or not extensions.has_kernel(op, "CUDA"):
            continue
        name = op.removeprefix("bitsandbytes::")
        if not extensions.runs_on_cpu(op):
            if not name.endswith(".out"):
                continue  # its CUDA kernel is made of other operators
            plain = getattr(torch.ops.bitsandbytes, name.removesuffix(".out")).default
            library.impl(name, functools.partial(_into_last_argument, plain), "CPU")
        gpu_operators.use_cpu_kernel(op, cpu_arguments="state1 state2")  # a paged optimizer's state is on the CPU
    patch.replace(
        sys.modules["bitsandbytes.functional"],
        get_paged=_paged,
        prefetch_tensor=lambda tensor, to_cpu=False: None,
        fill=lambda tensor, value, device=None, prefetch=True: tensor.fill_(value),
    )


def _hide_cuda(module: Any) -> None:
    """Keep bitsandbytes from loading its CUDA library, which needs torch's CUDA wheel."""
    if hasattr(module, "get_cuda_specs"):
        patch.replace(module, get_cuda_specs=lambda: None)


def install() -> None:
    patch.when_imported("bitsandbytes.cuda_specs", _hide_cuda)
    patch.when_imported("bitsandbytes.cextension", _replace_library)
