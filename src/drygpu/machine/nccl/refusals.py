"""What NCCL refuses, in torch's words for it. Each refusal is recorded with its tensor, for the diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from drygpu.machine import core
from drygpu.machine.nccl.reductions import Reduction
from drygpu.protocol import records
from drygpu.protocol.observations import NcclRefusal

_CARRIED = {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_CARRIED |= {"complex32", "complex64", "complex128"}
_CARRIED |= {"float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"}
_SCALAR_TYPES = {"int16": "Short", "uint16": "UInt16", "uint32": "UInt32", "uint64": "UInt64"}


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def record(rule: str, call: str, message: str, tensor: torch.Tensor | None, **facts: Any) -> None:
    if tensor is not None:
        origin = None if tensor.is_sparse else core.origin(tensor)
        facts |= {"dtype": dtype_name(tensor), "device": str(tensor.device), "origin": origin}
    records.write(NcclRefusal(rule, call, message, **facts))


def refuse(error: Exception, rule: str, call: str, tensor: torch.Tensor | None = None, **facts: Any) -> NoReturn:
    record(rule, call, str(error), tensor, **facts)
    raise error


def check(call: str, tensors: Sequence[torch.Tensor], *, contiguous: bool = True) -> None:
    for tensor in tensors:
        if tensor.is_sparse and call == "all_reduce":
            text = "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
            refuse(RuntimeError(text), "sparse", call, tensor)
        if not tensor.is_cuda or tensor.is_sparse:
            refuse(ValueError("Tensors must be CUDA and dense"), "sparse" if tensor.is_cuda else "cpu", call, tensor)
        if call in ("send", "recv"):
            if not in_memory_order(tensor).is_contiguous():
                text = "Tensors for P2P must be non-overlapping and dense"
                refuse(ValueError(text), "contiguous", call, tensor)
        elif contiguous and not _is_contiguous(tensor):
            refuse(ValueError("Tensors must be contiguous"), "contiguous", call, tensor)
        if (name := dtype_name(tensor)) not in _CARRIED:
            text = f"Input tensor data type is not supported for NCCL process group: {_SCALAR_TYPES.get(name, name)}"
            refuse(TypeError(text), "dtype", call, tensor)


def check_reduction(call: str, reduction: Reduction, tensor: torch.Tensor) -> None:
    name = reduction.name
    if name in ("BAND", "BOR", "BXOR"):
        refuse(ValueError(f"Cannot use ReduceOp.{name} with NCCL"), "bitwise", call, tensor, reduction=name)
    if name == "AVG" and tensor.dtype == torch.bool:
        refuse(TypeError("Cannot use ReduceOp.AVG with boolean inputs"), "reduction", call, tensor, reduction=name)
    if name == "PREMUL_SUM" and not tensor.is_floating_point():
        text = "PreMulSum Data type must be half, float, bfloat16 or double"
        refuse(TypeError(text), "reduction", call, tensor, reduction=name)
    if name in ("MIN", "MAX", "PRODUCT") and tensor.is_complex():
        text = f"{call} does not support {name} on complex tensors"
        refuse(ValueError(text), "reduction", call, tensor, reduction=name)


def check_multiple(call: str, whole: torch.Tensor, piece: torch.Tensor, members: int) -> None:
    """`whole` has one `piece` for every member."""
    gathers = "gather" in call
    if whole.dtype != piece.dtype:
        text = "output tensor must have the same type as input tensor"
        text = text if gathers else "input tensor must be the same type as the output tensor."
        refuse(TypeError(text), "pair", call, whole if gathers else piece)
    if whole.numel() != piece.numel() * members:
        text = "output tensor size must be equal to world_size times input tensor size"
        text = text if gathers else "input tensor must be the same size as output size times world size"
        refuse(ValueError(text), "pair", call, whole if gathers else piece)


def check_list(call: str, tensors: Sequence[torch.Tensor], own: torch.Tensor, members: int, seat: int | None) -> None:
    """A list with a tensor for each member. With a `seat`, only that one must be the size of `own`."""
    if len(tensors) != members:
        text = f"Incorrect list size {len(tensors)} for {call}. It should be {members}, the size of the process group."
        refuse(ValueError(text), "pair", call, tensors[0] if tensors else own)
    for position, tensor in enumerate(tensors):
        if tensor.dtype != own.dtype:
            text = f"invalid tensor type at index {position} (expected {own.dtype}, got {tensor.dtype})"
            refuse(ValueError(text), "pair", call, tensor)
        if seat in (None, position) and tensor.numel() != own.numel():
            text = f"invalid tensor size at index {position} (expected {tuple(own.shape)}, got {tuple(tensor.shape)})"
            refuse(ValueError(text), "pair", call, tensor)


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL sees memory, not strides: a channels-last or transposed tensor travels as it lies."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _is_contiguous(tensor: torch.Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=each) for each in formats)
