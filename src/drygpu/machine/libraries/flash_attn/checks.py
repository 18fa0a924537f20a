"""What flash-attn's kernels refuse, in their own words."""

from __future__ import annotations

import torch
from torch import Tensor

from drygpu.machine.kernels.attention import require_half_for_flash
from drygpu.machine.libraries import gpu_operators
from drygpu.machine.rules.call import require


def has_shape(name: str, tensor: Tensor | None, **sizes: int) -> None:
    require(tensor is None or tensor.shape == tuple(sizes.values()), f"{name} must have shape ({', '.join(sizes)})")


def on_gpu(**tensors: Tensor | None) -> None:
    gpu_operators.require_gpu("flash_attn", "{} must be on CUDA", tensors)


def indices(sequences: int, **tensors: Tensor | None) -> None:
    """Check tensors that must hold one int32 for each sequence."""
    for name, tensor in tensors.items():
        if tensor is not None:
            require(tensor.dtype == torch.int32, f"{name} must have dtype int32")
            require(tensor.is_contiguous(), f"{name} must be contiguous")
            has_shape(name, tensor, batch_size=sequences)


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: int, slopes: Tensor | None, p: float, softcap: float) -> None:
    require(torch.cuda.get_device_capability(q.device)[0] >= 8, "FlashAttention only supports Ampere GPUs or newer.")
    require_half_for_flash(q)
    require(k.dtype == q.dtype, "query and key must have the same dtype")
    require(v.dtype == q.dtype, "query and value must have the same dtype")
    require(sequences > 0, "batch size must be positive")
    heads, features = q.shape[-2:]
    require(features <= 256, "FlashAttention forward only supports head dimension at most 256")
    require(heads % k.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    require(softcap <= 0 or not p, "Softcapping does not support dropout for now")
    require(p < 1, "dropout_p must be less than 1")
    if slopes is not None:
        require(slopes.dtype == torch.float32, "ALiBi slopes must have dtype fp32")
        require(slopes.stride(-1) == 1, "ALiBi slopes tensor must have contiguous last dimension")
        fits = slopes.shape in ((heads,), (sequences, heads))
        require(fits, "alibi_slopes must have shape (num_heads) or (batch_size, num_heads)")


def dense(q: Tensor, k: Tensor, v: Tensor, entries: int) -> None:
    require(q.dim() == 4, "q must have shape (batch_size, seqlen_q, num_heads, head_size)")
    for name, tensor in ("k", k), ("v", v):
        has_shape(name, tensor, batch_size=entries, seqlen_k=k.shape[1], num_heads_k=k.shape[-2], head_size=q.shape[3])


def packed(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in ("k", k), ("v", v):
        has_shape(name, tensor, total_k=len(k), num_heads_k=k.shape[-2], head_size=q.shape[2])


def paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, sequences: int) -> None:
    require(table.dtype == torch.int32, "block_table must have dtype torch.int32")
    require(table.stride(-1) == 1, "block_table must have contiguous last dimension")
    require(k.shape[1] % 256 == 0, "Paged KV cache block size must be divisible by 256")
    has_shape("block_table", table, batch_size=sequences, max_num_blocks_per_seq=table.shape[-1])
    sizes = {"num_blocks": len(k), "page_block_size": k.shape[1], "num_heads_k": k.shape[-2], "head_size": q.shape[-1]}
    for name, tensor in ("k", k), ("v", v):
        has_shape(name, tensor, **sizes)


def appended(q: Tensor, k: Tensor, v: Tensor | None, cache: Tensor, capacity: int, lengths: Tensor | None) -> None:
    require(v is not None, "If key is supplied, value must also be passed in")
    require(lengths is not None, "If key is supplied, seqlens_k must also be passed in")
    require(q.shape[1] <= capacity, "If key is supplied, it must have seqlen <= the seqlen of the KV cache")
    sizes = {"batch_size": len(q), "seqlen_knew": k.shape[1], "num_heads_k": cache.shape[2], "head_size_og": q.shape[3]}
    for name, word, tensor in ("k", "Key", k), ("v", "Value", v):
        require(tensor is not None and tensor.dtype == q.dtype, f"{word} must have the same dtype as query")
        has_shape(name, tensor, **sizes)


def rotary(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, capacity: int) -> None:
    message = "If rotary cos/sin are provided, new key / value to be appended to KV cache must also be provided"
    require(k is not None, message)
    require(2 * cos.shape[1] <= q.shape[3], "rotary_dim must be <= headdim")
    require(cos.shape[1] % 8 == 0, "Only rotary dimensions divisible by 16 are currently supported")
    require(len(cos) >= capacity, "cos/sin seqlen must be at least the seqlen of KV cache")
    require(sin is not None, "If rotary cos is provided, rotary sin must also be provided")
    for name, tensor in ("rotary_cos", cos), ("rotary_sin", sin):
        assert tensor is not None
        require(tensor.shape == cos.shape[:2], f"{name} must have shape (seqlen_ro, params.rotary_dim / 2)")
        require(tensor.is_contiguous(), f"{name} must be contiguous")
        require(tensor.dtype == q.dtype, "rotary_cos must have the same dtype as query")
