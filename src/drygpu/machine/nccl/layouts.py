"""NCCL sees memory and not strides: it gets a tensor's first address and its number of elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from drygpu import usercode
from drygpu.findings import Finding
from drygpu.machine import core
from drygpu.protocol import records


def _order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: (tensor.shape[dim] == 1, -tensor.stride(dim)))


def in_memory_order(tensor: Tensor) -> Tensor:
    """The tensor with its dimensions sorted by stride. That is contiguous if it has no gaps and no overlaps."""
    return tensor if tensor.is_contiguous() else tensor.permute(_order(tensor))


def is_contiguous(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=each) for each in formats)


def memory(tensor: Tensor) -> Tensor:
    """What NCCL reads or writes for a GPU tensor, as a host tensor."""
    view = core.host_view(tensor)
    if view.is_contiguous():
        return view
    if view.storage_offset() * view.element_size() + view.nbytes > view.untyped_storage().nbytes():
        return view.contiguous()  # an expanded tensor: NCCL would run past its end, and drygpu must not
    return view.as_strided((view.numel(),), (1,))


def warn_if_misread(call: str, tensors: Sequence[Tensor], counterpart: Tensor | None = None) -> None:
    """For tensors whose strides torch does not check. Two that are permuted alike are copied correctly."""
    for tensor in tensors:
        alike = counterpart is None or _order(tensor) == _order(counterpart)
        if not tensor.is_contiguous() and not (in_memory_order(tensor).is_contiguous() and alike):
            warn(call, tensor)


def warn(call: str, tensor: Tensor) -> None:
    message = (
        f"{call} gets a tensor of shape {list(tensor.shape)} with strides {list(tensor.stride())}. torch does not "
        f"check that it is contiguous, and NCCL takes the {tensor.numel()} elements at its address, so the numbers are "
        "wrong."
    )
    fix = "Pass `.contiguous()` of an input. For an output, receive into a contiguous tensor and copy from that."
    records.write_finding(Finding("strided-collective", "warning", message, usercode.user_line(), fix=fix))
