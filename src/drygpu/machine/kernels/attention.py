"""CUDA's three fused attention kernels, which differ in what they return.

`Problem` computes them all, as well as the entry points in packed_attention.py and the stand-in for flash_attn.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import compat, core, patch
from drygpu.machine.kernels.registry import aten, dropped, keep_mask, next_seed, reporting_faults, substitute, wide
from drygpu.machine.rules.attention import Attention
from drygpu.machine.rules.call import Refusal, require
from drygpu.machine.rules.dtypes import REDUCED


@dataclass
class Problem:
    """Tensors are (batch, heads, length, features). Nothing of size length x length is kept for backward."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    seed: int | None = None  # of the dropout mask; None draws one
    softcap: float = 0.0  # if it is positive, tanh keeps the scores below it

    def __post_init__(self) -> None:
        if self.seed is None:
            self.seed = next_seed() if self.dropout else 0
        self.q, heads = wide(self.query), self.query.shape[1]
        self.k, self.v = (
            wide(each) if each.shape[1] == heads else wide(each).repeat_interleave(heads // each.shape[1], 1)
            for each in (self.key, self.value)
        )
        self.mask = None if self.bias is None else wide(self.bias)
        self.factor = 1 / math.sqrt(self.q.shape[-1]) if self.scale is None else self.scale
        is_plain = not self.dropout and self.softcap <= 0
        self.fits_cpu_kernel = is_plain and self.q.shape[-1] == self.v.shape[-1] and self.q.numel() > 0

    def _unmasked_scores(self) -> Tensor:
        scores = (self.q @ self.k.mT).contiguous().mul_(self.factor)
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap > 0 else scores

    def _scores(self) -> Tensor:
        scores = self._unmasked_scores()
        if self.mask is not None:
            scores += self.mask
        if self.causal:
            scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
        return scores

    def _dropped(self, weights: Tensor) -> Tensor:
        """Dropout with the problem's seed, so that backward drops the elements that forward did."""
        if not self.dropout:
            return weights
        return dropped(weights, keep_mask(weights, self.dropout, self.seed or 0), self.dropout)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each row of scores. A row that is all masked gives zeros."""
        if self.fits_cpu_kernel:
            out, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(
                self.q, self.k, self.v, 0.0, self.causal, attn_mask=self.mask, scale=self.factor
            )
            return out.to(self.query.dtype), log_sums.contiguous()
        scores = self._scores()
        weights = aten._safe_softmax(scores, -1)
        log_sums = (scores.amax(-1) - weights.amax(-1).log()).nan_to_num_(0.0)
        return (self._dropped(weights) @ self.v).to(self.query.dtype), log_sums

    def backward(
        self, grad: Tensor, results: tuple[Tensor, Tensor] | None = None, for_bias: bool = False
    ) -> tuple[Any, ...]:
        """The gradients of the query, the key, the value and the bias. `results` are those of `forward`, if known."""
        grad, grad_bias = wide(grad), None
        if self.fits_cpu_kernel and not for_bias:
            out, log_sums = results or self.forward()
            log_sums = log_sums.reshape(*self.q.shape[:2], -1)[..., : self.q.shape[2]]
            grad_q, grad_k, grad_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad,
                self.q,
                self.k,
                self.v,
                wide(out),
                log_sums,
                0.0,
                self.causal,
                attn_mask=self.mask,
                scale=self.factor,
            )
        else:
            weights = aten._safe_softmax(self._scores(), -1)
            grad_weights = self._dropped(grad @ self.v.mT)
            grad_scores = aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            if for_bias and self.bias is not None:
                grad_bias = grad_scores.to(self.bias.dtype)
            if self.softcap > 0:
                grad_scores = grad_scores * (1 - (self._unmasked_scores() / self.softcap).square())
            grad_q, grad_k = (grad_scores @ self.k).mul_(self.factor), (grad_scores.mT @ self.q).mul_(self.factor)
            grad_v = self._dropped(weights).mT @ grad
        grad_k, grad_v = (  # heads that share a key or a value add up their gradients
            grad if grad.shape == given.shape else grad.unflatten(1, (given.shape[1], -1)).sum(2)
            for grad, given in ((grad_k, self.key), (grad_v, self.value))
        )
        return *(each.to(self.query.dtype) for each in (grad_q, grad_k, grad_v)), grad_bias


def summed(*biases: Tensor | None) -> Tensor | None:
    given = [bias for bias in biases if bias is not None]
    return functools.reduce(torch.add, given) if given else None


def window_bias(q: Tensor, k: Tensor, first: int, before: int | None, after: int | None) -> Tensor | None:
    """A bias that lets a query see only so many keys before and after its own position. None or -1 sets no limit.

    `first` is the position of the first query among the keys.
    """
    hidden = q.new_full((), -math.inf, dtype=torch.float32).expand(q.shape[2], k.shape[2])
    too_early = None if before is None or before < 0 else hidden.tril(first - before - 1)
    too_late = None if after is None or after < 0 else hidden.triu(first + after + 1)
    return summed(too_early, too_late)


def seed_and_offset(seed: int | None) -> tuple[Tensor, Tensor]:
    """The two results in which a kernel keeps the seed of its dropout mask for backward."""
    return torch.tensor(seed, device="cpu"), torch.tensor(0, device="cpu")


def flash_random_state(seed: int | None) -> tuple[Tensor, Tensor]:
    """Flash attention keeps both numbers in its first result, and leaves the second unused."""
    return torch.stack(seed_and_offset(seed)).view(torch.uint64), torch.zeros((), dtype=torch.uint64, device="cpu")


def padded_log_sums(log_sums: Tensor) -> Tensor:
    """CUDA's efficient kernel rounds their number up to a multiple of 32."""
    return torch.nn.functional.pad(log_sums, (0, -log_sums.shape[2] % 32))


def _heads_inside(tensor: Tensor) -> Tensor:
    """The memory order in which CUDA's efficient kernel writes, which decides what `.view` accepts next."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _laid_out_like(tensor: Tensor, query: Tensor) -> Tensor:
    """The tensor in the memory order of `empty_like(query)`. Its last dimension may have another size."""
    strides = torch.empty_like(query).stride()
    order = [*sorted(range(tensor.dim() - 1), key=lambda dim: -strides[dim]), tensor.dim() - 1]
    return tensor.permute(order).contiguous().movedim(tuple(range(tensor.dim())), order)


@substitute("_scaled_dot_product_efficient_attention")
def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    problem = Problem(q, k, v, bias, p, causal, scale)
    out, log_sums = problem.forward()
    log_sums = padded_log_sums(log_sums) if for_backward else log_sums[..., :0].clone()
    return _heads_inside(out), log_sums, *seed_and_offset(problem.seed)


@substitute("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    p: float,
    wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    *grads, grad_bias = Problem(q, k, v, bias, p, causal, scale, int(seed)).backward(grad, (out, log_sums), wanted[3])
    return *map(_heads_inside, grads), grad_bias


@substitute("_scaled_dot_product_flash_attention")
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    problem = _flash_problem(q, k, v, p, causal, scale)
    out, log_sums = problem.forward()
    state, unused = flash_random_state(problem.seed)
    return _laid_out_like(out, q), log_sums, None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


@substitute("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    *_, p, causal, state, _ = rest
    problem = _flash_problem(q, k, v, p, causal, scale, int(state.view(torch.int64)[0]))
    return tuple(map(_laid_out_like, problem.backward(grad, (out, log_sums)), (q, k, v)))


def require_half_for_flash(query: Tensor) -> None:
    require(query.dtype in REDUCED, "FlashAttention only support fp16 and bf16 data type")


def _flash_problem(
    q: Tensor, k: Tensor, v: Tensor, p: float, causal: bool, scale: float | None, seed: int | None = None
) -> Problem:
    """Flash attention aligns a causal mask to the last key, where the others align it to the first."""
    require_half_for_flash(q)
    if not causal or q.shape[2] == k.shape[2]:
        return Problem(q, k, v, None, p, causal, scale, seed)
    return Problem(q, k, v, window_bias(q, k, k.shape[2] - q.shape[2], None, 0), p, False, scale, seed)


@substitute("_scaled_dot_product_cudnn_attention")
def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    p: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    problem = Problem(q, k, v, bias, p, causal, scale)
    out, log_sums = problem.forward()
    seed, offset = seed_and_offset(problem.seed)
    return _laid_out_like(out, q), log_sums.unsqueeze(-1), None, None, q.shape[2], k.shape[2], seed, offset, None


@substitute("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    *_, p, causal = rest
    grads = Problem(q, k, v, bias, p, causal, scale, int(seed)).backward(grad, (out, log_sums))
    return tuple(map(_laid_out_like, grads, (q, k, v)))


def _choice(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    if q.dim() == k.dim() == v.dim() == 3 and compat.since(compat.ATTENTION_FUSES_THREE_DIMENSIONS):
        q, k, v = q[None], k[None], v[None]
        mask = mask[None] if mask is not None and mask.dim() == 3 else mask
    choice = Attention(q, k, v, mask, p, causal, enable_gqa).backend()
    if isinstance(choice, Refusal):
        raise RuntimeError(choice.message)
    return choice


def _described(params: Any) -> Attention:
    fields = ("query", "key", "value", "attn_mask", "dropout", "is_causal", "enable_gqa")
    return Attention(*(getattr(params, field) for field in fields))


def install(library: Any) -> None:
    core.answers("attention_backend")(reporting_faults("_fused_sdp_choice", lambda *given: Attention(*given).backend()))
    for key in ("CUDA", "NestedTensorCUDA"):
        library.impl("_fused_sdp_choice", core.callback(_choice), key)
    patch.add(
        torch._C,
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=lambda params, debug: _described(params).fits_flash(),
        _can_use_mem_efficient_attention=lambda params, debug: _described(params).fits_efficient(),
        _can_use_cudnn_attention=lambda params, debug: _described(params).fits_cudnn(),
    )
