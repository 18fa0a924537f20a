"""flash-attn's three kernels as operators. Like the real ones, they keep nothing of size length x length on the GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drygpu.machine.kernels.attention import Problem, summed, window_bias
from drygpu.machine.kernels.registry import next_seed
from drygpu.machine.libraries import gpu_operators
from drygpu.machine.rules.temporaries import rounded

_ROWS_AT_ONCE = 512  # so that the host's memory grows with a sequence's length, and not with its square
_LARGEST_BLOCK = 128  # the real kernels cover `max_seqlen_q` or `max_seqlen_k`, rounded up to at most this many rows
_SCORING = "Tensor? slopes, float p, float scale, int left, int right, float softcap"
_PACKING = "Tensor? q_starts, Tensor? k_starts, Tensor? block_table, SymInt longest_q, SymInt longest_k"


@dataclass
class _Scoring:
    slopes: Tensor | None
    p: float
    scale: float
    left: int  # how many keys a query sees before its own position; negative for all
    right: int
    softcap: float

    def _alibi(self, q: Tensor, k: Tensor, first: int, sequence: int) -> Tensor | None:
        """A bias that falls with a key's distance from the query, at a slope for each head."""
        if self.slopes is None:
            return None
        slopes = self.slopes[sequence] if self.slopes.dim() == 2 else self.slopes
        positions = torch.arange(first, first + q.shape[2], device="cpu")
        return -slopes.view(1, -1, 1, 1) * (torch.arange(k.shape[2], device="cpu") - positions[:, None]).abs()

    def problems(self, q: Tensor, k: Tensor, v: Tensor, sequence: int, seed: int) -> Iterator[tuple[slice, Problem]]:
        """One sequence, cut into blocks of queries. Its tensors are (length, heads, features)."""
        key, value = _heads_first(k), _heads_first(v)
        for start in range(0, len(q) if len(k) else 0, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            query, first = _heads_first(q[rows]), start + len(k) - len(q)  # the last query is at the last key
            window = window_bias(query, key, first, self.left, self.right)
            bias = summed(window, self._alibi(query, key, first, sequence))
            own_seed = hash((seed, sequence, start)) % 2**62
            yield rows, Problem(query, key, value, bias, self.p, False, self.scale, own_seed, self.softcap)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, sequence: int, seed: int) -> None:
        """Fill one sequence's part of the results. A query that sees no key gives zeros, and infinity as its sum."""
        for rows, problem in self.problems(q, k, v, sequence, seed):
            part, sums = problem.forward()
            if problem.bias is not None:
                sums = sums.masked_fill(problem.bias.amax(-1).isneginf(), math.inf)
            out[rows], log_sums[:, rows] = part[0].transpose(0, 1), sums[0]


def _heads_first(tensor: Tensor) -> Tensor:
    """From (length, heads, features) to a float32 batch of one, as `Problem` takes it."""
    return tensor.transpose(0, 1)[None].float().contiguous()


def _spans(tensor: Tensor, starts: Tensor | None) -> list[Any]:
    """The index of each sequence in a dense batch, or in a packed one."""
    if starts is None:
        return list(range(len(tensor)))
    bounds = starts.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(tensor):
        raise RuntimeError(f"cu_seqlens must rise from 0 to at most {len(tensor)}, the number of tokens: got {bounds}")
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def _check_covered(sequence: Tensor, name: str, longest: int, result: str) -> None:
    if len(sequence) > rounded(longest, _LARGEST_BLOCK):
        raise RuntimeError(
            f"{name} is {longest}, but a sequence has {len(sequence)} tokens. "
            f"On a GPU, the end of {result} would be left uninitialized."
        )


def _empty_results(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
    return torch.empty_like(q), sums, q.new_empty(2, dtype=torch.int64)


def _forward(q: Tensor, k: Tensor, v: Tensor, q_starts: Any, k_starts: Any, *rest: Any) -> tuple[Tensor, ...]:
    pages, longest, _, _, *options = rest
    scoring, (out, log_sums, state) = _Scoring(*options), _empty_results(q)
    seed = next_seed() if scoring.p else 0
    out.zero_(), log_sums.fill_(math.inf), state.fill_(seed)
    if pages is None:
        keys = ((k[span], v[span]) for span in _spans(k, k_starts))
    else:
        places = (_paged(k, row, 0, length) for row, length in zip(pages, k_starts.diff().tolist(), strict=True))
        keys = ((k[place], v[place]) for place in places)
    for sequence, (span, pair) in enumerate(zip(_spans(q, q_starts), keys, strict=True)):
        _check_covered(q[span], "max_seqlen_q", longest, "its output")
        sums = log_sums[span] if q_starts is None else log_sums[:, span]
        scoring.attend(q[span], *pair, out[span], sums, sequence, seed)
    return out, log_sums, state


def _empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, (q, k, v)))


def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    q_starts, k_starts, longest, *options = rest
    scoring = _Scoring(*options)
    grad_q, grad_k, grad_v = (torch.zeros_like(each, dtype=torch.float32) for each in (q, k, v))
    for sequence, (q_span, k_span) in enumerate(zip(_spans(q, q_starts), _spans(k, k_starts), strict=True)):
        _check_covered(k[k_span], "max_seqlen_k", longest, "the gradients of its keys and values")
        for rows, problem in scoring.problems(q[q_span], k[k_span], v[k_span], sequence, int(state[0])):
            *parts, _ = problem.backward(_heads_first(grad[q_span][rows]))
            for total, part in zip((grad_q[q_span][rows], grad_k[k_span], grad_v[k_span]), parts, strict=True):
                total += part[0].transpose(0, 1)
    return tuple(each.to(q.dtype) for each in (grad_q, grad_k, grad_v))


def _paged(cache: Tensor, pages: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """The index of a sequence's positions in a cache that is cut into pages."""
    positions = torch.arange(start, end, device="cpu")
    return pages[positions // cache.shape[1]].long(), positions % cache.shape[1]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, result = cos.shape[-1], x.to(torch.float32, copy=True)
    parts = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    (a, b), cos, sin = (x[..., part].float() for part in parts), cos[:, None], sin[:, None]
    result[..., parts[0]], result[..., parts[1]] = a * cos - b * sin, a * sin + b * cos
    return result.to(x.dtype)


def _with_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    k, v, cos, sin, lengths, entries, padding, pages, interleaved, *options = rest
    scoring, (out, log_sums, _) = _Scoring(*options), _empty_results(q)
    out.zero_(), log_sums.fill_(math.inf)
    capacity = k_cache.shape[1] * (1 if pages is None else pages.shape[1])
    for sequence, query in enumerate(q):
        first = 0 if padding is None else int(padding[sequence])
        old_end = capacity if lengths is None else int(lengths[sequence])
        end = old_end + (0 if k is None else k.shape[1])
        if end > capacity:
            raise RuntimeError(f"The KV cache has room for {capacity} tokens, but sequence {sequence} needs {end}")
        entry = sequence if entries is None else int(entries[sequence])
        new, whole = (
            (entry, slice(start, end)) if pages is None else _paged(k_cache, pages[sequence], start, end)
            for start in (old_end, first)
        )
        if k is not None:
            key = k[sequence]
            if cos is not None:
                key = _rotated(key, cos[old_end:end], sin[old_end:end], interleaved)
                positions = slice(old_end, old_end + (len(query) if max(scoring.left, scoring.right) >= 0 else 1))
                query = _rotated(query, cos[positions], sin[positions], interleaved)
            k_cache[new], v_cache[new] = key, v[sequence]
        scoring.attend(query, k_cache[whole], v_cache[whole], out[sequence], log_sums[sequence], sequence, 0)
    return out, log_sums


forward = gpu_operators.define(
    f"flash_attn(Tensor q, Tensor k, Tensor v, {_PACKING}, bool deterministic, {_SCORING}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _empty_results,
    is_random=True,
)
backward = gpu_operators.define(
    "flash_attn_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor state, Tensor? q_starts, Tensor? k_starts, "
    f"SymInt longest_k, {_SCORING}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
with_cache = gpu_operators.define(
    "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? cos, "
    "Tensor? sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, "
    f"bool interleaved, {_SCORING}) -> (Tensor, Tensor)",
    _with_cache,
    lambda *arguments: _empty_results(*arguments)[:2],
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    q, k, v, q_starts, k_starts, pages, _, ctx.longest_k, ctx.is_deterministic, *ctx.options = inputs
    ctx.is_paged = pages is not None
    ctx.save_for_backward(q, k, v, q_starts, k_starts, *output)  # the real one keeps the results too
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scratch(q: Tensor, k: Tensor, q_starts: Tensor | None, is_deterministic: bool) -> list[Tensor]:
    """What the real backward pass allocates beside its results."""
    heads, features = q.shape[-2:]
    sequences = len(q) if q_starts is None else len(q_starts) - 1
    rows = sequences * rounded(q.shape[1], _LARGEST_BLOCK) if q_starts is None else len(q) + sequences * _LARGEST_BLOCK
    copies = 1
    if is_deterministic:  # the real kernel then gives each multiprocessor its own copy of the queries' gradient
        copies = math.ceil(torch.cuda.get_device_properties(q.device).multi_processor_count / (sequences * heads))
    row_sums = q.new_empty(rows, heads, dtype=torch.float32)
    wide_grad_q = row_sums.new_empty(copies, rows, heads, rounded(features, 32 if features <= 128 else 64))
    ungrouped = [k.new_empty(*k.shape[:-2], heads, features) for _ in "kv" if k.shape[-2] != heads]
    return [row_sums, wide_grad_q, *ungrouped]


def _differentiate(ctx: Any, grad: Tensor | None, *unused: Any) -> tuple[Tensor | None, ...]:
    if ctx.is_paged:
        raise RuntimeError("flash_attn has no backward pass for a paged KV cache")
    q, k, v, q_starts, k_starts, out, _, state = ctx.saved_tensors
    with torch.no_grad():
        grad = torch.zeros_like(out) if grad is None else grad
        scratch = _scratch(q, k, q_starts, ctx.is_deterministic)
        gradients = backward(grad, q, k, v, state, q_starts, k_starts, ctx.longest_k, *ctx.options)
        del scratch
    return *gradients, *[None] * (6 + len(ctx.options))


torch.library.register_autograd(forward, _differentiate, setup_context=_save)
