"""Batch norm's statistics as CUDA keeps them, SyncBatchNorm's pieces, and the fused RMS norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drygpu.machine.kernels.registry import aten, substitute, wide
from drygpu.machine.rules.dtypes import FLOATS, REDUCED, name_of, wrong_scalar_type


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return wide(values).view(-1, *[1] * (x.dim() - 2))


def _mismatch(x: Tensor, other: Tensor) -> str:
    if x.dim() == 2:
        return wrong_scalar_type(x.dtype, other.dtype)
    return (
        "Expected tensor for argument #1 'input' to have the same type as tensor for argument #2 'weight'; but type "
        f"torch.cuda.{name_of(x.dtype)}Tensor does not equal torch.cuda.{name_of(other.dtype)}Tensor (while checking "
        "arguments for cudnn_batch_norm)"
    )


def _wide_weight(weight: Tensor | None, x: Tensor) -> Tensor:
    """The CPU's kernel computes half-precision input in float32 only if it is given a float32 weight."""
    return x.new_ones(x.shape[1], dtype=torch.float32) if weight is None else wide(weight)


def _widened(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else wide(tensor) for tensor in tensors]


@substitute("native_batch_norm", dtypes=FLOATS)
@substitute("_native_batch_norm_legit", dtypes=FLOATS)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The saved statistics are float32 for half input, and are there in eval mode too."""
    running = [running_mean, running_var]
    for other in (weight, bias, *running):
        if other is not None and other.dtype != x.dtype and (x.dtype not in REDUCED or other.dtype != torch.float32):
            raise RuntimeError(_mismatch(x, other))
    if x.dtype in REDUCED:
        weight, bias, *running = _wide_weight(weight, x), *_widened(bias, *running)
    y, mean, inverse_std = torch.native_batch_norm(x, weight, bias, *running, training, momentum, eps)
    for kept, updated in zip((running_mean, running_var), running, strict=True):
        if kept is not None and kept is not updated:
            kept.copy_(updated)
    if not training and running[0] is not None and running[1] is not None:
        mean, inverse_std = running[0].clone(), (running[1] + eps).rsqrt_()
    return y, mean, inverse_std


@substitute("_native_batch_norm_legit.no_stats", dtypes=REDUCED)
def _batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    return _batch_norm(x, weight, bias, None, None, *rest)


@substitute("_batch_norm_with_update", dtypes=REDUCED)
def _batch_norm_with_update(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return *_batch_norm(x, weight, bias, mean, var, True, momentum, eps), x.new_empty(0, dtype=torch.uint8)


@substitute("native_batch_norm_backward", dtypes=REDUCED)
@substitute("batch_norm_backward", dtypes=REDUCED)
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    statistics, settings = _widened(*rest[:4]), rest[4:7]
    grad_x, *others = aten.native_batch_norm_backward(grad, x, _wide_weight(weight, x), *statistics, *settings)
    return grad_x, *(each if each is None or weight is None else each.to(weight.dtype) for each in others)


@substitute("batch_norm_stats")
def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(wide(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@substitute("batch_norm_gather_stats_with_counts")
def _gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    sizes = counts.to(means.dtype).view(-1, 1)
    total = sizes.sum()
    mean = (means * sizes).sum(0) / total
    spread = inverse_stds.pow(-2) - eps + (means - mean).square()
    squares = torch.where(sizes > 0, spread * sizes, 0).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + eps).rsqrt()


@substitute("batch_norm_gather_stats")
def _gather_stats(x: Tensor, means: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The same, with one count for all replicas."""
    with_counts = [*rest[:-1], means.new_full((len(means),), rest[-1])]
    return _gather_stats_with_counts(x, means, *with_counts)


@substitute("batch_norm_elemt", out="batch_norm_elemt.out")
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, eps: float
) -> Tensor:
    y = (wide(x) - _by_channel(mean, x)) * _by_channel(inverse_std if weight is None else inverse_std * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


@substitute("batch_norm_backward_reduce")
def _backward_reduce(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    sum_dy = wide(grad).sum(_all_but_channels(x))
    sum_dy_xmu = (wide(grad) * (wide(x) - _by_channel(mean, x))).sum(_all_but_channels(x))
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return (
        sum_dy if for_input else None,
        sum_dy_xmu if for_input else None,
        (sum_dy_xmu * inverse_std).to(dtype) if for_weight else None,
        sum_dy.to(dtype, copy=True) if for_bias else None,
    )


@substitute("batch_norm_backward_elemt")
def _backward_elementwise(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_variance = (wide(x) - _by_channel(mean, x)) * _by_channel(inverse_std.square() * sum_dy_xmu / total, x)
    scale = inverse_std if weight is None else inverse_std * weight
    return ((wide(grad) - _by_channel(sum_dy / total, x) - through_variance) * _by_channel(scale, x)).to(x.dtype)


@substitute("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    values = wide(x)
    squares = values.square().mean(list(range(-len(shape), 0)), keepdim=True)
    inverse_rms = (squares + (torch.finfo(values.dtype).eps if eps is None else eps)).rsqrt()
    y = values * inverse_rms
    return (y if weight is None else y * weight).to(x.dtype).contiguous(), inverse_rms


@substitute("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], inverse_rms: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    normalized = wide(x) * inverse_rms
    scaled = wide(grad) if weight is None else wide(grad) * weight
    along = (scaled * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
    grad_x = ((scaled - normalized * along) * inverse_rms).to(x.dtype).contiguous() if wanted[0] else None
    if weight is None or not wanted[1]:
        return grad_x, None
    return grad_x, (wide(grad) * normalized).sum_to_size(shape).to(weight.dtype)
