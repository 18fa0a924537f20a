"""Liger's Triton kernels give the loss and gradients of transformers' own layers."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

ids = torch.randint(64, (2, 8), device="cuda")
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}


def step(dtype):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)).to("cuda", dtype)
    loss = model(ids, labels=ids).loss
    loss.backward()
    return torch.cat([loss.view(1), *(weight.grad.float().flatten() for weight in model.parameters())])


expected = {dtype: step(dtype) for dtype in (torch.float32, torch.bfloat16)}
apply_liger_kernel_to_llama()
for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 2e-2):
    torch.testing.assert_close(step(dtype), expected[dtype], atol=tolerance / 4, rtol=tolerance)
print("finished")
