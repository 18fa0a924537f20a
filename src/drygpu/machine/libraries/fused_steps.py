"""The fused optimizer kernels that DeepSpeed and apex share. They compute in float32 and need no GPU memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.machine.libraries import gpu_operators


def _adam_direction(
    grad: Tensor, p: Tensor, m: Tensor, v: Tensor, share: float, beta1: float, beta2: float, *rest: float
) -> Tensor:
    """Update the two moments, of which the first takes this `share` of the gradient."""
    eps, step, is_decoupled, is_corrected, decay = rest
    grad = grad if is_decoupled else grad + decay * p
    m.mul_(beta1).add_(grad, alpha=share)
    v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    first, second = (1 - beta**step if is_corrected else 1 for beta in (beta1, beta2))
    direction = m / first / ((v / second).sqrt() + eps)
    return direction + decay * p if is_decoupled else direction


def _adam(grad: Tensor, p: Tensor, m: Tensor, v: Tensor, lr: float, beta1: float, *rest: float) -> None:
    p -= lr * _adam_direction(grad, p, m, v, 1 - beta1, beta1, *rest)


def _lamb(grad: Tensor, p: Tensor, m: Tensor, v: Tensor, norm: Tensor, lr: float, *rest: float) -> None:
    largest_norm, adapts, *options = rest
    direction = _adam_direction(grad * largest_norm / norm if norm > largest_norm > 0 else grad, p, m, v, *options)
    if adapts and p.any() and direction.any():
        lr *= float(p.norm() / direction.norm())
    p -= lr * direction


def _clamped_lamb(grad: Tensor, p: Tensor, m: Tensor, v: Tensor, ratio: Tensor, lr: float, *rest: float) -> None:
    """DeepSpeed's LAMB. It corrects the bias in the step's size, and limits the ratio of the norms."""
    beta1, beta2, largest, least, eps, grad_scale, step, is_eps_outside, is_corrected, decay = rest
    m.lerp_(grad / grad_scale, 1 - beta1)
    v.lerp_((grad / grad_scale).square(), 1 - beta2)
    direction = m / (v.sqrt() + eps if is_eps_outside else (v + eps).sqrt()) + decay * p
    ratio.fill_((p.norm() / direction.norm()).clamp(least, largest) if p.any() and direction.any() else 1)
    p -= lr * ((1 - beta2**step) ** 0.5 / (1 - beta1**step) if is_corrected else 1) * ratio.item() * direction


def _lion(grad: Tensor, p: Tensor, m: Tensor, lr: float, beta1: float, beta2: float, step: float, decay: float) -> None:
    p.mul_(1 - lr * decay).add_(torch.where(beta1 * m + (1 - beta1) * grad > 0, -lr, lr))
    m.mul_(beta2).add_(grad, alpha=1 - beta2)


def _sgd(grad: Tensor, p: Tensor, m: Tensor, lr: float, momentum: float, dampening: float, *rest: float) -> None:
    is_nesterov, is_first, early_decay, late_decay = rest
    grad = grad + early_decay * p
    if momentum:
        m.copy_(grad if is_first else momentum * m + (1 - dampening) * grad)
        grad = grad + momentum * m if is_nesterov else m
    p -= lr * (grad + late_decay * p)


def _adagrad(grad: Tensor, p: Tensor, total: Tensor, lr: float, eps: float, is_decoupled: float, decay: float) -> None:
    grad = grad if is_decoupled else grad + decay * p
    direction = grad / (total.addcmul_(grad, grad).sqrt() + eps)
    p -= lr * (direction + decay * p if is_decoupled else direction)


def _novograd(grad: Tensor, p: Tensor, m: Tensor, norm: Tensor, lr: float, share: float, *rest: float) -> None:
    """`norm` is the running norm of this gradient."""
    is_euclidean, beta1, beta2, eps, step, is_decoupled, is_corrected, decay = rest
    power, new = (2, grad.norm()) if is_euclidean else (1, grad.abs().max())
    norm.copy_((beta2 * norm**power + (1 - beta2) * new**power) ** (1 / power))
    first, second = (1 - beta**step if is_corrected else 1 for beta in (beta1, beta2))
    spread = norm / second**0.5 + eps
    m.mul_(beta1).add_(grad if is_decoupled else grad / spread + decay * p, alpha=share)
    p -= lr * (m / first / spread + decay * p if is_decoupled else m / first)


_RULES: dict[str, Callable[..., None]] = {
    rule.__name__.lstrip("_"): rule for rule in (_adagrad, _adam, _clamped_lamb, _lamb, _lion, _novograd, _sgd)
}


def _compute(rule: str, grad: Tensor, written: list[Tensor], numbers: list[float]) -> None:
    wide = [tensor.float() for tensor in written]
    _RULES[rule](grad.float().reshape(wide[0].shape), *wide, *numbers)
    for tensor, result in zip(written, wide, strict=True):
        tensor.copy_(result)


_step = gpu_operators.define("fused_step(str rule, Tensor grad, Tensor(a!)[] written, float[] numbers) -> ()", _compute)
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def step(rule: str, tensors: Sequence[Tensor], *numbers: Any, scalar: Tensor | None = None) -> None:
    """Update one parameter. The tensors are its gradient, itself and its state; the numbers are those of the rule.

    `scalar` is for the rules that read or write a norm, or a ratio of norms, on the GPU.
    """
    grad, *written = (tensor.data for tensor in tensors)
    operands = dict(zip(("grad", "param", "state", "second state"), (grad, *written), strict=False))
    gpu_operators.require_gpu(f"multi_tensor_{rule}", "expected input to be on cuda", operands)
    for tensor in operands.values():
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _FORMATS):
            raise RuntimeError("A tensor was not contiguous.")
        if tensor.numel() != grad.numel():
            raise RuntimeError("Size mismatch")
    unchecked_step(rule, grad, written if scalar is None else [*written, scalar], numbers)


def unchecked_step(rule: str, grad: Tensor, written: list[Tensor], numbers: Sequence[Any]) -> None:
    _step(rule, grad, written, [float(number) for number in numbers])
