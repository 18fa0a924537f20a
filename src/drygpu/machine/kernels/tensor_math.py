"""Dropout, and the dtypes that CUDA's softmax, matrix products and histogram have over the CPU's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drygpu.machine.kernels.registry import aten, keep_mask, next_seed, substitute
from drygpu.machine.rules import dtypes


@substitute("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not x.is_floating_point() and p < 1:
        raise NotImplementedError(dtypes.not_implemented("fused_dropout", x.dtype)[1])
    mask = keep_mask(x, p, next_seed())
    return (x * mask).mul_(1 / (1 - p) if p < 1 else 0), mask.bool()


@substitute("_fused_dropout")
def _fused_dropout(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return x * mask / keep, mask


@substitute("_masked_scale")
def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale


def _softmax(name: str) -> None:
    @substitute(name, out=f"{name}.out", dtypes=dtypes.HALF)
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return getattr(torch, name)(x.float() if half_to_float else x, dim, False)

    @substitute(f"{name}_backward_data", dtypes=[torch.float32])
    def backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        return getattr(torch, f"{name}_backward_data")(grad, output, dim, grad.dtype).to(input_dtype)


def _with_out_dtype(name: str, product: Callable[..., Tensor]) -> None:
    @substitute(f"{name}.dtype", out=f"{name}.dtype_out")
    def compute(*args: Any, **scalars: Any) -> Tensor:
        *tensors, out_dtype = args
        first, second = tensors[-2].dtype, tensors[-1].dtype
        if first != second:
            raise RuntimeError("input dtypes must be the same")
        if out_dtype != first and (out_dtype != torch.float32 or first not in dtypes.REDUCED):
            raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        return product(*(each.float() if first in dtypes.REDUCED else each for each in tensors), **scalars).to(
            out_dtype
        )


_softmax("_softmax")
_softmax("_log_softmax")
for _name in ("mm", "bmm", "addmm", "baddbmm"):
    _with_out_dtype(_name, getattr(torch, _name))


@substitute("histc", out="histc.out", dtypes=dtypes.INTEGERS)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return aten.histc(x.double(), bins, min, max).to(x.dtype)
