"""Two training steps of a 70B Llama with FSDP2, as it would be submitted with torchrun. It needs transformers."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

LLAMA_70B = LlamaConfig(
    num_hidden_layers=80,
    hidden_size=8192,
    intermediate_size=28672,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
    use_cache=False,
)


def sharded_model() -> torch.nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LLAMA_70B)
    model.gradient_checkpointing_enable()
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mp_policy=precision)
    fully_shard(model, mp_policy=precision).to_empty(device="cuda")
    for weight in model.parameters():  # a real job loads its checkpoint here
        torch.nn.init.constant_(weight, 0.02)
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1, help="sequences of 8,192 tokens on each GPU")
    batch = parser.parse_args().batch
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = sharded_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for text in torch.randint(LLAMA_70B.vocab_size, (2, batch, 8192), device="cpu"):
        text = text.cuda()
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print("peak", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
