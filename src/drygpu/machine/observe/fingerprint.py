"""A cheap checksum of a tensor, to tell whether two ranks hold the same numbers."""

from __future__ import annotations

import ctypes
import zlib

import torch

from drygpu.machine.nccl import pending, refusals

_WHOLE = 16 << 10
_SAMPLES, _SAMPLE = 8, 1 << 10


def of(tensor: object, *, whole: bool = False) -> int | None:
    """None for what cannot be read now without disturbing the program, or is not plain memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    assert isinstance(tensor, torch.Tensor)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cuda or tensor.is_cpu):
            return None
        if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor) or pending.is_unwritten(tensor):
            return None
        size = tensor.nbytes
        if not size or tensor.untyped_storage().nbytes() < size:
            return None
        if not refusals.in_memory_order(tensor).is_contiguous():
            return None
        start = tensor.data_ptr()
    if whole or size <= _WHOLE:
        return zlib.crc32(ctypes.string_at(start, min(size, 1 << 24)))
    step = (size - _SAMPLE) // (_SAMPLES - 1)
    return zlib.crc32(b"".join(ctypes.string_at(start + index * step, _SAMPLE) for index in range(_SAMPLES)))
