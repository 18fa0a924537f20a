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


def _lamb(grad: Tensor, p: Tensor, m: Tensor, v: Tensor, lr: float, clip: float, adapts: float, *rest: float) -> None:
    direction = _adam_direction(grad / clip, p, m, v, *rest)
    if adapts and p.any() and direction.any():
        lr *= float(p.norm() / direction.norm())
    p -= lr * direction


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


_RULES: dict[str, Callable[..., None]] = {"adam": _adam, "lamb": _lamb, "lion": _lion, "sgd": _sgd}


def _compute(rule: str, grad: Tensor, written: list[Tensor], numbers: list[float]) -> None:
    wide = [tensor.float() for tensor in written]
    _RULES[rule](grad.float().reshape(wide[0].shape), *wide, *numbers)
    for tensor, result in zip(written, wide, strict=True):
        tensor.copy_(result)


_step = gpu_operators.define(
    "fused_step(str rule, Tensor grad, Tensor(a!)[] written, float[] numbers) -> ()", _compute, gpu_operators.no_results
)
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def step(rule: str, tensors: Sequence[Tensor], *numbers: Any) -> None:
    """Update one parameter. The tensors are its gradient, itself and its state; the numbers are those of the rule."""
    grad, *written = (tensor.data for tensor in tensors)
    for tensor in (grad, *written):
        if not tensor.is_cuda:
            error = RuntimeError(f"expected input to be on cuda: it is on {tensor.device}, but expected a GPU")
            raise gpu_operators.misplaced(error, f"multi_tensor_{rule}", {"grad": grad, "param": written[0]})
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _FORMATS):
            raise RuntimeError("A tensor was not contiguous.")
        if tensor.numel() != grad.numel():
            raise RuntimeError("Size mismatch")
    _step(rule, grad, written, [float(number) for number in numbers])


def for_lists(rule: str) -> Callable[..., None]:
    """The rule as a `multi_tensor_*` kernel, which takes a list of gradients, one of parameters, and so on."""

    def step_each(chunk_size: int, overflow: Tensor, lists: Sequence[Sequence[Tensor]], *numbers: Any) -> None:
        for tensors in zip(*lists, strict=True):
            step(rule, tensors, *numbers)

    return step_each
