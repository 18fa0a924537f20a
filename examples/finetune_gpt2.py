"""Fine-tune distilgpt2 for a few steps: on the CPU with `python`, or on every GPU with `torchrun`.

The global batch is the same either way and dropout is off unless `--dropout` is given, so the losses are too.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
STEPS, LENGTH = 3, 12
TEXTS = [
    "A tensor lives on one device, and an operator wants all of its inputs there.",
    "Each rank holds a copy of the model and reads its own share of the batch.",
    "After the backward pass, the ranks average their gradients and take the same step.",
    "A collective that one rank skips leaves all of the others waiting for it forever.",
]

distributed = "RANK" in os.environ
rank, world, device = 0, 1, torch.device("cpu")
if distributed:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, world = dist.get_rank(), dist.get_world_size()
if len(TEXTS) % world:
    raise SystemExit(f"{len(TEXTS)} texts cannot be shared evenly by {world} ranks")

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer(TEXTS[rank::world], max_length=LENGTH, truncation=True, return_tensors="pt").input_ids.to(device)
rates = {} if "--dropout" in sys.argv else {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
model = AutoModelForCausalLM.from_pretrained(MODEL, **rates).to(device).train()
if distributed:
    model = DistributedDataParallel(model, device_ids=[device.index])
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

for step in range(1, STEPS + 1):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    loss = loss.detach()
    if distributed:
        dist.all_reduce(loss, dist.ReduceOp.AVG)
    if rank == 0:
        print(f"step {step}  loss {loss.item():.4f}  on {world} x {device.type}")

if distributed:
    dist.destroy_process_group()
