"""What NCCL refuses, in torch's words for it. Each refusal is recorded with its tensor, for the diagnosis."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from drygpu.machine import compat, core, values
from drygpu.machine.nccl.layouts import in_memory_order, is_contiguous
from drygpu.machine.nccl.reductions import Reduction
from drygpu.machine.rules.dtypes import name_of, wrong_scalar_type
from drygpu.protocol import records
from drygpu.protocol.observations import NcclRefusal

Layout = Literal["contiguous", "dense", "any"]  # what a call demands of a tensor's strides

_CARRIED = {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_CARRIED |= {"complex32", "complex64", "complex128"}
_CARRIED |= {"float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"}
_NEVER_REDUCED = ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")

_applies = ContextVar("applies", default=True)


@contextlib.contextmanager
def waived() -> Iterator[None]:
    """Skip NCCL's rules on devices, dtypes and reductions inside this block, for a call on gloo."""
    token = _applies.set(False)
    try:
        yield
    finally:
        _applies.reset(token)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def mark(error: Exception, rule: str, call: str, tensor: Tensor | None = None, **facts: Any) -> None:
    """Record the facts of a refusal, and name its rule on the error so that the diagnosis can join the two."""
    if tensor is not None:
        origin = None if tensor.is_sparse else core.origin(tensor)
        facts |= {"dtype": dtype_name(tensor), "device": str(tensor.device), "origin": origin}
        facts["is_view"] = tensor._is_view()
    records.write(NcclRefusal(rule, call, str(error), **facts))
    error.drygpu_rule = rule  # type: ignore[attr-defined]


def refuse(error: Exception, rule: str, call: str, tensor: Tensor | None = None, **facts: Any) -> NoReturn:
    mark(error, rule, call, tensor, **facts)
    raise error


def check(call: str, tensors: Sequence[Tensor], layout: Layout = "contiguous") -> None:
    for tensor in tensors if _applies.get() else ():
        if tensor.is_sparse and call == "all_reduce":
            text = "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
            refuse(RuntimeError(text), "sparse", call, tensor)
        if not tensor.is_cuda or tensor.is_sparse:
            refuse(ValueError("Tensors must be CUDA and dense"), "sparse" if tensor.is_cuda else "cpu", call, tensor)
        if layout == "dense" and not in_memory_order(tensor).is_contiguous():
            text = f"Tensors {'for P2P ' * (call in ('send', 'recv'))}must be non-overlapping and dense"
            refuse(ValueError(text), "contiguous", call, tensor)
        if layout == "contiguous" and not is_contiguous(tensor):
            refuse(ValueError("Tensors must be contiguous"), "contiguous", call, tensor)
        if dtype_name(tensor) in _NEVER_REDUCED and call in ("all_reduce", "reduce_scatter"):
            refuse(RuntimeError("Unsupported Float8 type for NCCL reduction"), "float8", call, tensor)
        if dtype_name(tensor) not in _CARRIED:
            if call in ("all_to_all", "gather", "scatter"):  # torch builds these from sends, in another file
                refuse(RuntimeError(f"Unconvertible NCCL type {name_of(tensor.dtype)}"), "dtype", call, tensor)
            text = f"Input tensor data type is not supported for NCCL process group: {name_of(tensor.dtype)}"
            refuse(TypeError(text), "dtype", call, tensor)


def check_on_gpu(call: str, tensors: Sequence[Tensor]) -> None:
    """Refuse a CPU tensor among those from which torch takes the call's device, as it does before any other check."""
    for tensor in tensors:
        if tensor.is_cpu and _applies.get():
            refuse(RuntimeError("CUDAGuardImpl initialized with non-CUDA DeviceType: cpu"), "cpu", call, tensor)


def check_alike(call: str, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            if call == "all_to_all":
                refuse(RuntimeError("Tensors must be on the same device"), "pair", call, tensor)
            refuse(ValueError("Expected list of tensors on the same device"), "pair", call, tensor)
        if tensor.dtype != tensors[0].dtype:
            refuse(TypeError("Tensors must have identical type"), "pair", call, tensor)


def check_reduction(call: str, reduction: Reduction, tensor: Tensor) -> None:
    name, factor = reduction
    if not _applies.get():
        return
    if name in ("BAND", "BOR", "BXOR"):
        refuse(ValueError(f"Cannot use ReduceOp.{name} with NCCL"), "bitwise", call, tensor, reduction=name)
    if name == "AVG" and tensor.dtype == torch.bool:
        refuse(TypeError("Cannot use ReduceOp.AVG with boolean inputs"), "reduction", call, tensor, reduction=name)
    is_float8 = dtype_name(tensor).startswith("float8")
    if name == "PREMUL_SUM" and (is_float8 or not tensor.is_floating_point()):
        text = "PreMulSum Data type must be half, float, bfloat16 or double"
        refuse(TypeError(text), "reduction", call, tensor, reduction=name)
    mixed = isinstance(factor, Tensor) and factor.dtype != tensor.dtype
    if mixed and (tensor.dtype != torch.bfloat16 or compat.since(compat.PREMUL_SUM_WANTS_A_BFLOAT16_FACTOR)):
        refuse(RuntimeError(wrong_scalar_type(tensor.dtype, factor.dtype)), "pair", call, factor)
    if name in ("MIN", "MAX", "PRODUCT") and tensor.is_complex():
        text = f"{call} does not support {name} on complex tensors"
        refuse(ValueError(text), "reduction", call, tensor, reduction=name)
    if is_float8 and torch.cuda.get_device_capability(tensor.device) < (9, 0):
        refuse(invalid_argument("FP8 reduction support begins with sm90 capable devices."), "float8", call, tensor)


def invalid_argument(detail: str) -> Exception:
    return dist.DistBackendError(
        "NCCL error: invalid argument (run with NCCL_DEBUG=WARN for details)\n"
        f"ncclInvalidArgument: Invalid value for an argument.\nLast error:\n{detail}"
    )


def check_multiple(call: str, whole: Tensor, piece: Tensor, members: int) -> None:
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


def check_list(call: str, tensors: Sequence[Tensor], own: Tensor, members: int, seat: int | None = None) -> None:
    """A list with a tensor for each member. The one at `seat` must have as many elements as `own`.

    torch leaves some of this unchecked, and NCCL then runs past the end of a buffer.
    """
    if not tensors:
        refuse(RuntimeError("Received an empty list"), "pair", call, own)
    if len(tensors) != members:
        text = f"Incorrect list size {len(tensors)} for {call}. It should be {members}, the size of the process group."
        refuse((ValueError if call in ("gather", "scatter") else RuntimeError)(text), "pair", call, tensors[0])
    for position, tensor in enumerate(tensors):
        if tensor.dtype != own.dtype:
            text = f"invalid tensor type at index {position} (expected {own.dtype}, got {tensor.dtype})"
            refuse(ValueError(text), "pair", call, tensor)
        if seat == position and tensor.numel() != own.numel():
            _refuse_size(call, position, own, tensor)


def check_shapes(call: str, tensors: Sequence[Tensor], own: Tensor) -> None:
    """gather and scatter compare whole shapes, where the other calls count elements."""
    for position, tensor in enumerate(tensors):
        if tensor.is_cpu and _applies.get():
            text = f"ProcessGroupNCCL::{call}: invalid tensor type at index {position} (expected {own.device}, got cpu)"
            refuse(ValueError(text), "cpu", call, tensor)
        if tensor.shape != own.shape:
            _refuse_size(call, position, own, tensor)


def _refuse_size(call: str, position: int, own: Tensor, tensor: Tensor) -> NoReturn:
    wanted, got = (", ".join(map(str, each.shape)) for each in (own, tensor))
    text = f"ProcessGroupNCCL::{call}: invalid tensor size at index {position} (expected ({wanted}), got ({got}))"
    refuse(ValueError(text), "pair", call, tensor)


def check_for_nan(call: str, tensors: Sequence[Tensor]) -> None:
    """With TORCH_NCCL_NAN_CHECK, a kernel looks at each input and asserts."""
    for tensor in tensors:
        if tensor.is_floating_point() and (known := values.real(tensor)) is not None:
            try:
                torch._assert_async(~tensor.detach().float().isnan().any())
            except RuntimeError as error:
                if known.float().isnan().any():  # otherwise this is the sticky error of an earlier assert
                    mark(error, "nan", call, tensor)
                raise
