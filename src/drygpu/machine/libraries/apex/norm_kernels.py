"""The kernels of apex's norms. For backward they save their input or their output, and one number for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.machine.kernels.registry import wide
from drygpu.machine.libraries import gpu_operators
from drygpu.machine.rules.dtypes import FLOATS, wrong_scalar_type


def _empty_results(rows: Tensor, weights: list[Tensor], *options: Any) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(rows, dtype=(weights or [rows])[0].dtype)
    return out, rows.new_empty(len(rows), 1, dtype=torch.promote_types(rows.dtype, torch.float32))


def _centred(rows: Tensor, centred: bool) -> Tensor:
    return rows - rows.mean(1, keepdim=True) if centred else rows


def _compute(rows: Tensor, weights: list[Tensor], eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    x = _centred(wide(rows), centred)
    inverse_spread = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    x = x * inverse_spread
    for combine, weight in zip((torch.mul, torch.add), weights, strict=False):
        x = combine(x, weight.flatten())
    return x.to((weights or [rows])[0].dtype), inverse_spread


def _empty_gradients(grad: Tensor, kept: Tensor, inverse_spread: Tensor, weights: list[Tensor], *options: Any) -> Any:
    return [torch.empty_like(each) for each in (kept, *weights)]


def _compute_gradients(grad: Tensor, kept: Tensor, inverse_spread: Tensor, weights: list[Tensor], *options: Any) -> Any:
    eps, centred, kept_output = options
    grad, x, scale = wide(grad), wide(kept), wide(weights[0]).flatten() if weights else grad.new_ones(())
    if not kept_output:
        x = _centred(x, centred) * inverse_spread
    elif weights:  # the output is divided by a weight that is kept away from zero, as in apex
        x = (x - weights[1].flatten() if centred else x) / scale.abs().clamp(min=eps).copysign(scale)
    scaled = grad * scale
    grad_rows = (_centred(scaled, centred) - x * (scaled * x).mean(1, keepdim=True)) * inverse_spread
    results = grad_rows, (grad * x).sum(0), grad.sum(0)
    return [result.to(like.dtype).view(like.shape) for result, like in zip(results, (kept, *weights), strict=False)]


_forward = gpu_operators.define(
    "apex_norm(Tensor input, Tensor[] weights, float eps, bool centred) -> (Tensor, Tensor)", _compute, _empty_results
)
_backward = gpu_operators.define(
    "apex_norm_backward(Tensor grad, Tensor kept, Tensor inverse_spread, Tensor[] weights, float eps, bool centred, "
    "bool kept_output) -> Tensor[]",
    _compute_gradients,
    _empty_gradients,
)


def _check(input: Tensor, weights: list[Tensor], shape: tuple[int, ...], mixed: bool) -> None:
    tensors = dict(zip(("input", "gamma", "beta"), (input, *weights), strict=False))
    gpu_operators.require_gpu("apex's fused norm", "{} must be a CUDA tensor", tensors)
    if not shape or input.shape[-len(shape) :] != shape:
        expected = f"expected input with shape [*, {', '.join(map(str, shape))}]"
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, {expected}, but got input of size{list(input.shape)}"
        )
    if input.dtype not in FLOATS:
        raise RuntimeError(f"\"layer_norm_cuda_kernel\" not implemented for '{input.dtype}'")
    for weight in weights:
        if weight.shape != shape:
            raise RuntimeError(f"Expected a weight of the normalized_shape {list(shape)}, but got {list(weight.shape)}")
        if weight.dtype != (dtype := weights[0].dtype if mixed else input.dtype):
            raise RuntimeError(wrong_scalar_type(dtype, weight.dtype))


def normalize(
    ctx: Any,
    input: Tensor,
    weights: list[Tensor],
    shape: Sequence[int],
    eps: float,
    keeps_output: bool = False,
    *,
    centred: bool,
    mixed: bool = False,
) -> Tensor:
    """The forward pass of an autograd Function. `weights` are the weight and the bias, as far as there are any."""
    _check(input, weights, tuple(shape), mixed)
    rows = input.contiguous().view(-1, torch.Size(shape).numel())
    out, inverse_spread = _forward(rows, weights, eps, centred)
    out = out.view(input.shape).detach()  # a view could not be changed in place afterwards
    ctx.options = eps, centred, keeps_output
    ctx.save_for_backward(out if keeps_output else rows, inverse_spread, *weights)
    return out


@torch.no_grad()
def differentiate(ctx: Any, grad: Tensor) -> list[Tensor]:
    """The gradients of the input and the weights."""
    kept, inverse_spread, *weights = ctx.saved_tensors
    rows = len(inverse_spread), grad.numel() // max(len(inverse_spread), 1)
    grad_rows, *others = _backward(
        grad.contiguous().view(rows), kept.reshape(rows), inverse_spread, weights, *ctx.options
    )
    return [grad_rows.view(grad.shape), *others]
