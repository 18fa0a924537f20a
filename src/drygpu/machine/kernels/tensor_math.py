"""Dropout, and the dtypes and arguments that single operators have on CUDA and not on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drygpu.machine.kernels.registry import aten, dropped, keep_mask, masked, next_seed, substitute
from drygpu.machine.rules import dtypes


@substitute("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not x.is_floating_point() and p < 1:
        raise NotImplementedError(dtypes.not_implemented("fused_dropout", x.dtype).message)
    mask = keep_mask(x, p, next_seed())
    return dropped(x, mask, p), mask


@substitute("native_dropout_backward", dtypes=dtypes.FLOATS)
def _dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype != torch.bool or mask.shape != grad.shape:
        return aten.native_dropout_backward(grad, mask, scale)
    return masked(grad, mask, scale)


@substitute("_fused_dropout")
def _fused_dropout(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return x * mask / keep, mask


@substitute("_masked_scale")
def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale


def _softmax(name: str) -> None:
    @substitute(name, out=f"{name}.out", dtypes=dtypes.REDUCED)
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        if half_to_float and x.dtype != torch.float16:
            raise RuntimeError("conversion is supported for Half type only")
        return getattr(torch, name)(x.float() if half_to_float else x, dim, False)

    @substitute(f"{name}_backward_data", dtypes=[torch.float32])
    def backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        return getattr(torch, f"{name}_backward_data")(grad, output, dim, grad.dtype).to(input_dtype)


def _with_out_dtype(name: str) -> None:
    @substitute(f"{name}.dtype", out=f"{name}.dtype_out")
    def compute(*args: Any, **scalars: Any) -> Tensor:
        *tensors, out_dtype = args
        first, second = tensors[-2].dtype, tensors[-1].dtype
        if first != second:
            raise RuntimeError("input dtypes must be the same")
        if out_dtype != first and (out_dtype != torch.float32 or first not in dtypes.REDUCED):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        operands = (each.float() if first in dtypes.REDUCED else each for each in tensors)
        return getattr(torch, name)(*operands, **scalars).to(out_dtype)


_softmax("_softmax")
_softmax("_log_softmax")
for _name in ("mm", "bmm", "addmm", "baddbmm"):
    _with_out_dtype(_name)


@substitute("histc", out="histc.out", dtypes=dtypes.INTEGERS)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return aten.histc(x.double(), bins, min, max).to(x.dtype)


def _through(
    name: str, served: frozenset[torch.dtype], through: torch.dtype, result: torch.dtype | None = None
) -> None:
    """Compute in a dtype that the CPU has and that holds the values exactly."""

    @substitute(name, dtypes=served)
    def compute(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(aten, name)(x.to(through), *args, **kwargs).to(result or x.dtype)


_through("median", dtypes.BOOL, torch.uint8)
_through("nanmedian", dtypes.BOOL, torch.uint8)
_through("trace", dtypes.BOOL, torch.uint8, torch.int64)
_through("max_unpool2d", dtypes.INTEGERS, torch.float64)
_through("max_unpool3d", dtypes.INTEGERS, torch.float64)


@substitute("abs.out", dtypes=dtypes.BOOL)
def _abs_of_bool(x: Tensor, *, out: Tensor) -> Tensor:
    return out.resize_(x.shape).copy_(x)


@substitute("nansum", out="nansum.out", dtypes=dtypes.COMPLEX)
def _nansum(
    x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    values = x.to(torch.promote_types(x.dtype, torch.complex64))
    return values.masked_fill(values.isnan(), 0).sum(dim, keepdim).to(dtype or x.dtype)


def _triangle_indices(name: str) -> None:
    @substitute(name)
    def compute(*args: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        indices = getattr(torch, name)(*args, device="cpu")
        if indices.numel() and dtype is not None and dtype not in (torch.int32, torch.int64):
            raise NotImplementedError(dtypes.not_implemented(f"{name}_cuda", dtype).message)
        return indices.to(dtype or torch.int64)


_triangle_indices("tril_indices")
_triangle_indices("triu_indices")


@substitute("rrelu_with_noise", dtypes=dtypes.WHOLE)
def _random_relu(x: Tensor, *args: Any, **options: Any) -> Tensor:
    """CUDA returns an empty tensor before it looks at the dtype."""
    return aten.rrelu_with_noise(x, *args, **options) if x.numel() else x.clone()


@substitute("_linalg_svd")
def _svd(matrix: Tensor, *args: bool, driver: str | None = None) -> tuple[Tensor, ...]:
    """`driver` picks among cuSOLVER's methods, and the CPU refuses it."""
    if driver not in (None, "gesvd", "gesvdj", "gesvda"):
        raise RuntimeError(f"torch.linalg.svd: unknown svd driver {driver} in svd_cusolver computation.")
    return aten._linalg_svd(matrix, *args)


@substitute("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA keeps no buffer for backward."""
    return aten.log_sigmoid_forward(x)[0], x.new_empty(0)


@substitute("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad * x.neg().sigmoid_()
