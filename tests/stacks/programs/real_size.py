"""Under --shapes-only each stand-in takes tensors far larger than the host, and the real package's GPU memory."""

import gc
import importlib.util
import resource

import pytest
import torch
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam, FusedLAMB
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from torch import nn

GIB = 1 << 30


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda", dtype=dtype, requires_grad=True)


def takes(gib, work):
    """The most that `work` allocates."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = work()
    assert (torch.cuda.max_memory_allocated() - before) / GIB == pytest.approx(gib, abs=0.06)
    return result


q, k, v = empty(4, 32768, 32, 128), empty(4, 32768, 8, 128), empty(4, 32768, 8, 128)  # q has 1 GiB
out = takes(1, lambda: flash_attn_func(q, k, v, dropout_p=0.1, causal=True))
# The gradients, q's in float32, and k's and v's ungrouped.
takes(1.5 + 2 + 2, lambda out=out: out.backward(out.detach()))
mask = torch.arange(32768, device="cuda") < torch.tensor([[32768], [32768], [1], [32767]], device="cuda")
tokens, indices, starts, longest, _ = unpad_input(q, mask)
assert starts.tolist() == [0, 32768, 65536, 65537, 98304]
out = takes(0.75, lambda: flash_attn_varlen_func(tokens, tokens, tokens, starts, starts, longest, longest))
assert pad_input(out, indices, 4, 32768).shape == q.shape
new = torch.ones(4, 1, 8, 128, device="cuda").bfloat16()
assert takes(0, lambda: flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=9)).isfinite().all()
with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
    flash_attn_func(q.float(), k, v)

del out
x = empty(65536, 8192)
for norm, kept in (FusedLayerNorm(8192), 2), (FusedRMSNorm(8192, memory_efficient=True), 1):
    before = torch.cuda.memory_allocated()
    out = norm.to(x)(x * 2)
    assert (torch.cuda.memory_allocated() - before) / GIB == pytest.approx(kept, abs=0.01)
    out.sum().backward()
    del out

weight = empty(16384, 16384, dtype=torch.float32)
weight.grad = torch.empty_like(weight)
takes(2, FusedAdam([weight]).step)
takes(2, FusedLAMB([weight]).step)

if importlib.util.find_spec("bitsandbytes"):
    import bitsandbytes as bnb

    weights = [empty(4096, 4096) for _ in range(48)]  # whole numbers of this size would ordinarily be real
    for each in weights:
        each.grad = torch.empty_like(each)
    takes(1.52, bnb.optim.AdamW8bit(weights).step)
    takes(0, bnb.optim.PagedAdamW8bit(weights).step)
    takes(0, bnb.optim.PagedAdamW32bit(weights).step)
    for make, size in (
        (lambda: bnb.nn.LinearNF4(8192, 32768, compute_dtype=torch.bfloat16), 0.129),
        (lambda: bnb.nn.Linear8bitLt(8192, 32768, has_fp16_weights=False, threshold=6.0), 0.25),
    ):
        before = torch.cuda.memory_allocated()
        layer = make().cuda()
        assert (torch.cuda.memory_allocated() - before) / GIB == pytest.approx(size, abs=0.005)
        layer(x[:4096].half()).sum().backward()
        del layer
        gc.collect()  # the layer and its weight refer to each other

if importlib.util.find_spec("deepspeed"):
    import deepspeed

    takes(2, deepspeed.ops.adam.FusedAdam([weight]).step)
    offloaded = nn.Parameter(weight.detach().cpu())
    offloaded.grad = weight.grad.cpu()
    takes(0, deepspeed.ops.adam.DeepSpeedCPUAdam([offloaded]).step)

if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def put(target, value):
        tl.store(target, value)

    @triton.jit
    def pick(rows, columns, order, picked, width):
        row = tl.load(order + tl.program_id(0))
        put(picked + row, tl.load(rows + row * width + tl.load(columns + row)))

    columns, order = torch.full((1000,), 7, device="cuda"), torch.arange(1000, device="cuda")
    picked = torch.full((1000,), torch.nan, device="cuda")
    pick[(1000,)](x, columns, order, picked, 8192)
    assert picked.isfinite().all()
    assert len(x[order[order < columns]]) == 7  # what the kernel only read is still real

assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * 2**20  # KiB
print("finished")
