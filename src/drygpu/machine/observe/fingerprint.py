"""A checksum of a tensor, to tell whether two ranks hold the same numbers."""

from __future__ import annotations

import ctypes

import torch

from drygpu.machine import core
from drygpu.machine.nccl import pending, refusals


def of(tensor: object, elements: int | None = None) -> int | None:
    """Of all its bytes, or of its first elements. None for what cannot be read now, or is not plain memory."""
    if not isinstance(tensor, torch.Tensor) or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
            return None
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor) or pending.is_unwritten(tensor):
            return None
        end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
        if not tensor.nbytes or tensor.untyped_storage().nbytes() < end:
            return None
        if not (tensor.is_contiguous() or refusals.in_memory_order(tensor).is_contiguous()):
            return None
        part = tensor.data.as_strided((elements,), (1,)) if elements and elements < tensor.numel() else tensor
        checksum = ctypes.c_uint64()
        return checksum.value if core.native.checksum(part._cdata, ctypes.byref(checksum)) else None
