"""The attention kernels' lower entry points, which take (batch, length, heads, features) or packed sequences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import unsupported
from drygpu.machine.kernels import attention
from drygpu.machine.kernels.attention import Problem
from drygpu.machine.kernels.registry import next_seed, substitute
from drygpu.machine.rules.call import require

Starts = tuple[Tensor | None, Tensor | None]  # where each sequence begins among the queries, and among the keys

_TOP_LEFT = 1  # the efficient kernel's number for a causal mask that is aligned to the first key; 2 is the last key


@dataclass
class _Batch:
    """A dense batch, or with `starts` the sequences that lie end to end in a batch of one."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    starts: Starts
    dropout: float
    scale: float | None
    window: tuple[int | None, int | None]  # how far a query sees before and after itself; negative for no limit
    seed: int
    align_to_end: bool = True

    def _problems(self) -> Iterator[tuple[slice, slice, Problem]]:
        spans = (
            [slice(None)] if starts is None else [slice(*pair) for pair in itertools.pairwise(starts.tolist())]
            for starts in self.starts
        )
        for number, (rows, columns) in enumerate(zip(*spans, strict=True)):
            q, k, v = (each.transpose(1, 2) for each in (self.q[:, rows], self.k[:, columns], self.v[:, columns]))
            if q.shape[2] and k.shape[2]:
                first = k.shape[2] - q.shape[2] if self.align_to_end else 0
                bias = attention.summed(self.bias, attention.window_bias(q, k, first, *self.window))
                yield rows, columns, Problem(q, k, v, bias, self.dropout, False, self.scale, self.seed + number)

    def forward(self) -> tuple[Tensor, Tensor]:
        out = self.q.new_zeros(*self.q.shape[:3], self.v.shape[3])
        log_sums = self.q.new_zeros(self.q.shape[0], self.q.shape[2], self.q.shape[1], dtype=torch.float32)
        for rows, _, problem in self._problems():
            part, log_sums[..., rows] = problem.forward()
            out[:, rows] = part.transpose(1, 2)
        return out, log_sums

    def backward(self, grad: Tensor, for_bias: bool = False) -> tuple[Tensor | None, ...]:
        grads, grad_bias = [torch.zeros_like(each) for each in (self.q, self.k, self.v)], None
        for rows, columns, problem in self._problems():
            *parts, grad_bias = problem.backward(grad[:, rows].transpose(1, 2), for_bias=for_bias)
            for whole, span, part in zip(grads, (rows, columns, columns), parts, strict=True):
                whole[:, span] = part.transpose(1, 2)
        return *grads, grad_bias


def _refuse_options(kernel: str, options: dict[str, Any]) -> None:
    for name in options.keys() - {"num_splits", "num_splits_key", "shared_storage_dqdkdv"}:
        if options[name] is not None:
            unsupported.refuse(f"the `{name}` argument of {kernel} attention")


def _flash_batch(
    tensors: tuple[Tensor, ...], starts: Starts, p: float, causal: bool, seed: int, options: dict[str, Any]
) -> _Batch:
    attention.require_half_for_flash(tensors[0])
    require(all(each.dtype == tensors[0].dtype for each in tensors), "query and key must have the same dtype")
    scale, before, after = (options.pop(name, None) for name in ("scale", "window_size_left", "window_size_right"))
    _refuse_options("flash", options)
    q, k, v = (each if each.dim() == 4 else each.unsqueeze(0) for each in tensors)
    packed = starts if tensors[0].dim() == 3 else (None, None)
    return _Batch(q, k, v, None, packed, p, scale, (before, 0 if causal else after), seed)


@substitute("_flash_attention_forward")
def _flash(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor | None, k_starts: Tensor | None, *rest: Any, **options: Any
) -> tuple[Tensor, ...]:
    *_, p, causal, _ = rest
    batch = _flash_batch((q, k, v), (q_starts, k_starts), p, causal, next_seed() >> 1 if p else 0, options)
    results = (each[0] if q.dim() == 3 else each for each in batch.forward())
    return *results, *attention.flash_random_state(batch.seed), q.new_empty(0)


@substitute("_flash_attention_backward")
def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...]:
    _, _, q_starts, k_starts, _, _, p, causal, state, _ = rest
    batch = _flash_batch((q, k, v), (q_starts, k_starts), p, causal, int(state.view(torch.int64)[0]), options)
    grads = batch.backward(grad if q.dim() == 4 else grad.unsqueeze(0))
    return tuple(each.view_as(like) for each, like in zip(grads, (q, k, v), strict=False) if each is not None)


def _efficient_batch(
    tensors: tuple[Any, ...], starts: Starts, p: float, mask_type: int, seed: int, options: dict[str, Any]
) -> _Batch:
    q, k, v, bias = tensors
    require(q.dtype in (torch.float16, torch.bfloat16, torch.float32), "Only fp32, half & bf16 supported at the moment")
    scale = options.pop("scale", None)
    _refuse_options("memory-efficient", options)
    return _Batch(q, k, v, bias, starts, p, scale, (None, 0 if mask_type else None), seed, mask_type != _TOP_LEFT)


@substitute("_efficient_attention_forward")
def _efficient(*args: Any, **options: Any) -> tuple[Any, ...]:
    q_starts, k_starts, longest_q, longest_k, p, mask_type = args[4:10]
    batch = _efficient_batch(args[:4], (q_starts, k_starts), p, mask_type, next_seed() >> 1 if p else 0, options)
    lengths = longest_q or batch.q.shape[1], longest_k or batch.k.shape[1]
    out, log_sums = batch.forward()
    if q_starts is not None:
        rows = log_sums[0].mT.split(q_starts.diff().tolist())
        log_sums = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).mT
    return out, attention.padded_log_sums(log_sums), *attention.seed_and_offset(batch.seed), *lengths


@substitute("_efficient_attention_backward")
def _efficient_backward(grad: Tensor, *args: Any, **options: Any) -> tuple[Tensor | None, ...]:
    _, q_starts, k_starts, _, _, _, p, seed, _, mask_type, for_bias = args[4:]
    return _efficient_batch(args[:4], (q_starts, k_starts), p, mask_type, int(seed), options).backward(grad, for_bias)
