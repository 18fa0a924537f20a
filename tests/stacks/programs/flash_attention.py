"""The flash_attn stand-in against attention written out in float64 on the CPU."""

import importlib.metadata
import importlib.util
import math

import pytest
import torch
from torch.testing import assert_close

probe = compile("__import__('importlib.util').util.find_spec('flash_attn')", "/site-packages/library.py", "eval")
assert eval(probe) is None
assert importlib.util.find_spec("flash_attn") and eval(probe)

import flash_attn  # noqa: E402
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache  # noqa: E402
from flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences  # noqa: E402

assert importlib.metadata.version("flash-attn") == flash_attn.__version__
torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=True)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def plain(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None):
    """One sequence, one head at a time."""
    q, k, v = (each.cpu().double() for each in (q, k, v))
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (math.inf if reach < 0 else reach for reach in window_size)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    heads = []
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        scores = q[:, head] @ k[:, shared].T * (softmax_scale or q.shape[2] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        weights = (scores - (0 if alibi_slopes is None else alibi_slopes[head].item()) * ahead.abs()).exp() * seen
        heads.append(weights / weights.sum(1, keepdim=True).clamp(min=1e-100) @ v[:, shared])
    return torch.stack(heads, 1).half().cuda()


def each_plain(q, k, v, **options):
    return torch.stack([plain(*sequence, **options) for sequence in zip(q, k, v, strict=True)])


def agree(got, expected, *inputs):
    grad = torch.randn_like(got)
    pairs = [(each, *(torch.autograd.grad(each, inputs, grad) if inputs else ())) for each in (got, expected)]
    assert_close(*pairs, atol=4e-3, rtol=4e-3)


slopes = torch.rand(4, device="cuda")
for options in ({}, {"causal": True}, {"window_size": (2, 1), "softmax_scale": 0.5}, {"softcap": 2.0}):
    for queries, keys in (5, 5), (3, 7), (7, 3), (520, 9):
        q, k, v = randn(2, queries, 4, 12), randn(2, keys, 2, 12), randn(2, keys, 2, 12)
        if queries < 10:
            agree(flash_attn_func(q, k, v, **options), each_plain(q, k, v, **options), q, k, v)
        else:
            assert_close(flash_attn_func(q, k, v, **options), each_plain(q, k, v, **options), atol=4e-3, rtol=4e-3)
q, k, v = (qkv := randn(2, 6, 3, 4, 16)).unbind(2)
options = {"causal": True, "alibi_slopes": slopes}
agree(flash_attn.flash_attn_qkvpacked_func(qkv, **options), each_plain(*qkv.unbind(2), **options), qkv)
agree(flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:]), each_plain(q, k, v), qkv)
agree(torch.compile(flash_attn_func, fullgraph=True)(q, k, v), each_plain(q, k, v), qkv)
log_sums = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()).div(4).logsumexp(-1)
assert_close(flash_attn_func(q, k, v, return_attn_probs=True)[1], log_sums)

mask = torch.arange(6, device="cuda") < int32([[6], [4]])
packed, indices, starts, longest, lengths = unpad_input(qkv, mask)
assert (starts.tolist(), longest, lengths.tolist()) == ([0, 6, 10], 6, [6, 4])
got = pad_input(flash_attn.flash_attn_varlen_qkvpacked_func(packed, starts, longest, causal=True), indices, 2, 6)
agree(got, each_plain(*qkv.unbind(2), causal=True) * mask[..., None, None], qkv)
_, indices, starts, longest = unpad_input_for_concatenated_sequences(qkv[:, :4], int32([[1, 2, 0, 0], [4, 0, 0, 0]]))
assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
q, kv = randn(5, 4, 16), randn(9, 2, 1, 16)
got = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, int32([0, 2, 5]), int32([0, 5, 9]), 3, 5, causal=True)
parts = plain(q[:2], *kv[:5].unbind(1), causal=True), plain(q[2:], *kv[5:].unbind(1), causal=True)
agree(got, torch.cat(parts), q, kv)

# With the identity as values, the output shows which weights were dropped.
q, k, v = randn(1, 16, 1, 16), randn(1, 16, 1, 16), torch.eye(16).half().cuda().view(1, 16, 1, 16).requires_grad_()
got = flash_attn_func(q, k, v, dropout_p=0.25)
weights = (q[0, :, 0].float() @ k[0, :, 0].float().T / 4).softmax(-1) * (got[0, :, 0] != 0) / 0.75
assert 0.1 < (got == 0).float().mean() < 0.4 and not torch.equal(got, flash_attn_func(q, k, v, dropout_p=0.25))
agree(got, (weights @ v[0, :, 0].float()).half().view_as(got), q, k, v)

# The real backward pass adds the queries' gradient up in float32, and has the keys' and values' for each query head.
q, k, v = randn(1, 512, 4, 32), randn(1, 512, 1, 32), randn(1, 512, 1, 32)
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.memory_allocated()
flash_attn_func(q, k, v).backward(q.detach())
results, scratch, for_rows = 2 * q.nbytes + 2 * k.nbytes, 4 * q.nbytes, 2 * 4 * 512 * 4
assert torch.cuda.max_memory_allocated() - before == pytest.approx(results + scratch + for_rows, rel=0.01)


def turned(x, start):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[start : start + len(x), None]).flatten(-2).half()


with torch.no_grad():
    turns = torch.polar(torch.ones(512, 8), torch.randn(512, 8)).cuda()
    rotary = {"rotary_cos": turns.real.half().contiguous(), "rotary_sin": turns.imag.half().contiguous()}
    q, k, v, ends = randn(2, 2, 4, 16), randn(2, 2, 2, 16), randn(2, 2, 2, 16), [255, 3]
    caches = randn(4, 256, 2, 16), randn(4, 256, 2, 16)
    table = int32([[2, 0], [1, 3]])
    flat = [cache[table].flatten(1, 2) for cache in caches]
    keys = [torch.cat([flat[0][row, :end], turned(k[row], end)]) for row, end in enumerate(ends)]
    values = [torch.cat([flat[1][row, :end], v[row]]) for row, end in enumerate(ends)]
    queries = [turned(q[row], end) for row, end in enumerate(ends)]
    expected = each_plain(queries, keys, values, causal=True)
    options = {"cache_seqlens": int32(ends), "causal": True, **rotary}
    agree(flash_attn_with_kvcache(q, *caches, k, v, block_table=table, **options), expected)
    agree(flash_attn_with_kvcache(q, *flat, k, v, **options), expected)
    assert torch.equal(flat[1][1, 3:5], v[1]) and torch.equal(caches[1][0, 0], v[0, 1])
    spans = int32([0, 2, 4]), int32([0, 257, 262]), 2, 257
    got = flash_attn_varlen_func(torch.cat(queries), *caches, *spans, causal=True, block_table=table)
    agree(got, expected.flatten(0, 1))
    got = flash_attn_with_kvcache(q, *flat, cache_seqlens=5, cache_batch_idx=int32([1, 0]), cache_leftpad=int32([2, 2]))
    agree(got, each_plain(q, *(cache.flip(0)[:, 2:5] for cache in flat)))

x, tokens = randn(1, 4, 4, 16), randn(200, 4, 16)
whole = int32([0, 200])
for message, call in {
    "only support fp16 and bf16": lambda: flash_attn_func(x.float(), x.float(), x.float()),
    "query and key must have the same dtype": lambda: flash_attn_func(x, x.bfloat16(), x),
    "v must be on CUDA": lambda: flash_attn_func(x, x, x.cpu()),
    "same device": lambda: flash_attn_func(x, x, x.to(1)),
    "must divide number of heads": lambda: flash_attn_func(x, x[:, :, :3], x[:, :, :3]),
    "v must have shape": lambda: flash_attn_func(x, x, x[..., :8]),
    "at most 256": lambda: flash_attn_func(*[randn(1, 1, 1, 264)] * 3),
    "cu_seqlens_k must have dtype int32": lambda: flash_attn_varlen_func(*[tokens] * 3, whole, whole.long(), 200, 200),
    "max_seqlen_q is 100": lambda: flash_attn_varlen_func(*[tokens] * 3, whole, whole, 100, 200),
    "max_seqlen_k is 100": lambda: flash_attn_varlen_func(*[tokens] * 3, whole, whole, 200, 100).sum().backward(),
    "cu_seqlens must rise": lambda: flash_attn_varlen_func(*[tokens] * 3, whole * 2, whole, 400, 200),
    "divisible by 256": lambda: flash_attn_with_kvcache(x, x, x, block_table=int32([[0]])),
    "has room for 4 tokens": lambda: flash_attn_with_kvcache(x, x, x, x, x, cache_seqlens=1),
}.items():
    with pytest.raises(RuntimeError, match=message):
        call()
print("finished")
