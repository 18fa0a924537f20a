"""bitsandbytes' layers and optimizers against torch's own in float32."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torch.testing import assert_close

torch.manual_seed(0)


def error(got, expected):
    return ((got.float() - expected).norm() / expected.norm()).item()


plain = nn.Linear(256, 128)
for make, most in (
    (lambda: bnb.nn.LinearNF4(256, 128, compute_dtype=torch.float16), 0.12),  # 16 levels
    (lambda: bnb.nn.LinearFP4(256, 128, compute_dtype=torch.float16), 0.2),
    (lambda: bnb.nn.Linear8bitLt(256, 128, has_fp16_weights=False, threshold=3.0), 0.02),
):
    layer = make()
    layer.load_state_dict(plain.state_dict())
    layer.cuda()
    assert layer.weight.nbytes <= plain.weight.numel()
    for rows in (1, 8):
        x = torch.randn(rows, 256, requires_grad=True)
        on_gpu = x.detach().half().cuda().requires_grad_()
        got, expected = layer(on_gpu), plain(x)
        assert got.is_cuda and error(got.cpu(), expected) < most
        got.float().sum().backward(), expected.sum().backward()
        assert error(on_gpu.grad.cpu(), x.grad) < 1.5 * most
    with pytest.raises(RuntimeError, match="device"):
        layer(x.half())

weight = torch.randn(128, 256, device="cuda")
packed, state = bnb.functional.quantize_4bit(weight, quant_type="nf4")
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.memory_allocated()
restored = bnb.functional.dequantize_4bit(packed, state)
assert torch.cuda.max_memory_allocated() - before == weight.nbytes and error(restored, weight) < 0.12
assert_close(bnb.functional.dequantize_4bit(packed, state, out=torch.empty_like(weight)), restored)

start, grads = torch.randn(400, 256, device="cuda"), torch.randn(3, 400, 256, device="cuda")


def trained(make):
    parameter = nn.Parameter(start.clone())
    optimizer = make([parameter], lr=0.1, weight_decay=0.1)
    before = torch.cuda.memory_allocated()
    for parameter.grad in grads:
        optimizer.step()
    state = (torch.cuda.memory_allocated() - before) / parameter.numel()
    return parameter.detach() - start, round(state)


expected, _ = trained(torch.optim.AdamW)
for name, most, size in (
    ("AdamW", 1e-5, 8),
    ("AdamW8bit", 0.03, 2),
    ("PagedAdamW", 1e-5, 0),
    ("PagedAdamW8bit", 0.03, 0),
):
    change, state_bytes = trained(getattr(bnb.optim, name))
    assert error(change, expected) < most and state_bytes == size, (name, error(change, expected), state_bytes)
print("finished")
