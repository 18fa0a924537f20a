"""Compiled code gives eager mode's values and gradients."""

import copy

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)), torch.randn(3, 4)
model(x).sin().sum().backward()
for options in ({}, {"mode": "reduce-overhead"}, {"mode": "max-autotune", "dynamic": True}, {"backend": "cudagraphs"}):
    torch.compiler.reset()
    twin = copy.deepcopy(model).to("cuda:1")
    twin.zero_grad()
    torch.compiler.cudagraph_mark_step_begin()
    torch.compile(twin, fullgraph=True, **options)(x.to("cuda:1")).sin().sum().backward()
    assert_close(twin[0].weight.grad.cpu(), model[0].weight.grad)

static, graph = x.cuda(), torch.cuda.CUDAGraph()
wave = torch._dynamo.optimize("inductor", nopython=True)(lambda x: x.sin() * 2)
wave(static)
with torch.cuda.graph(graph):
    result = wave(static)
static.neg_()
graph.replay()
assert_close(result.cpu(), -x.sin() * 2)

# Attention and convolution choose the strides of their results, and the traced views rely on them.
block = nn.Sequential(nn.Conv1d(4, 4, 1), nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True)).cuda()
tokens = torch.randn(2, 4, 16, device="cuda")
with torch.autocast("cuda", torch.bfloat16):
    losses = [each(tokens).sin().mean() for each in (block, torch.compile(block, fullgraph=True))]
assert_close(*(torch.autograd.grad(loss, block[0].weight) for loss in losses), atol=2e-3, rtol=0.02)

query = torch.randn(1, 1, 128, 16, requires_grad=True)
expected = nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128, device="cuda")
on_gpu = query.cuda()
attended = torch.compile(flex_attention)(on_gpu, on_gpu, on_gpu, block_mask=mask).cpu()
assert_close(attended, expected)
assert_close(*(torch.autograd.grad(each.sum(), query) for each in (attended, expected)), atol=1e-4, rtol=1e-4)


def fusable(x):
    return (x * 2 + 1).tanh() * x


if hasattr(torch.jit, "script"):
    scripted = torch.jit.script(fusable)
    for _ in range(4):
        assert_close(scripted(x.cuda()).cpu(), fusable(x))
print("finished")
