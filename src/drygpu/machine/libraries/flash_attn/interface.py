"""The functions of `flash_attn`, with the real signatures: transformers reads them to see what it may pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drygpu.machine import unsupported
from drygpu.machine.libraries.flash_attn import checks, kernels
from drygpu.machine.rules.call import require

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    checks.on_gpu(q=q, k=k, v=v, alibi_slopes=alibi_slopes)
    checks.attention(q, k, v, len(q), alibi_slopes, dropout_p, softcap)
    checks.dense(q, k, v, len(q))
    scoring = _scoring(q, k.shape[1], alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    results = kernels.forward(q, k, v, None, None, None, q.shape[1], k.shape[1], deterministic, *scoring)
    return _results(results, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    starts = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    checks.on_gpu(q=q, k=k, v=v, alibi_slopes=alibi_slopes, block_table=block_table, **starts)
    sequences = cu_seqlens_q.numel() - 1
    checks.attention(q, k, v, sequences, alibi_slopes, dropout_p, softcap)
    for name, tensor in starts.items():
        require(tensor.dtype == torch.int32, f"{name} must have dtype int32")
        require(tensor.is_contiguous(), f"{name} must be contiguous")
        require(tensor.shape == (sequences + 1,), f"{name} must have shape (batch_size + 1)")
    require(q.dim() == 3, "q must have shape (total_q, num_heads, head_size)")
    if block_table is None:
        checks.packed(q, k, v)
    else:
        checks.paged(q, k, v, block_table, sequences)
    scoring = _scoring(q, max_seqlen_k, alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    packing = cu_seqlens_q, cu_seqlens_k, block_table, int(max_seqlen_q), int(max_seqlen_k)
    results = kernels.forward(q, k, v, *packing, deterministic, *scoring)
    return _results(results, dropout_p, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = qkv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    assert k_cache.stride(-1) == 1, "k_cache must have contiguous last dimension"
    assert v_cache.stride(-1) == 1, "v_cache must have contiguous last dimension"
    if isinstance(cache_seqlens, int):
        cache_seqlens = k_cache.new_full((len(q),), cache_seqlens, dtype=torch.int32)
    indices = {"seqlens_k": cache_seqlens, "cache_batch_idx": cache_batch_idx, "leftpad_k": cache_leftpad}
    tensors = {"q": q, "kcache": k_cache, "vcache": v_cache, "k": k, "v": v, "rotary_cos": rotary_cos}
    tensors |= {"rotary_sin": rotary_sin, **indices, "block_table": block_table}
    checks.on_gpu(**tensors, alibi_slopes=alibi_slopes)
    checks.attention(q, k_cache, v_cache, len(q), alibi_slopes, 0.0, softcap)
    checks.indices(len(q), **indices)
    capacity = k_cache.shape[1]
    if block_table is None:
        checks.dense(q, k_cache, v_cache, len(k_cache))
    else:
        require(cache_batch_idx is None, "Paged KVcache does not support cache_batch_idx")
        require(cache_leftpad is None, "We don't support Paged KV and leftpad_k running at the same time yet")
        checks.paged(q, k_cache, v_cache, block_table, len(q))
        capacity *= block_table.shape[1]
    if k is not None:
        checks.appended(q, k, v, k_cache, capacity, cache_seqlens)
    if rotary_cos is not None:
        checks.rotary(q, k, rotary_cos, rotary_sin, capacity)
    scoring = _scoring(q, capacity, alibi_slopes, 0.0, softmax_scale, causal, window_size, softcap)
    results = kernels.with_cache(*tensors.values(), rotary_interleaved, *scoring)
    return results if return_softmax_lse else results[0]


def _scoring(
    q: Tensor, keys: int, slopes: Any, p: float, scale: float | None, causal: bool, window: Any, softcap: float
) -> tuple[Any, ...]:
    left, right = (-1 if reach >= keys else int(reach) for reach in window)
    return slopes, p, q.shape[-1] ** -0.5 if scale is None else scale, left, 0 if causal else right, softcap


def _results(results: tuple[Tensor, ...], p: float, with_probabilities: bool) -> Any:
    out, log_sums, _ = results
    if with_probabilities and p:
        unsupported.refuse("flash_attn's `return_attn_probs` with dropout, whose layout is the GPU kernel's own")
    return (out, log_sums, out.new_empty(0)) if with_probabilities else out
