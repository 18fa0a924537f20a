"""Three stages of eight ranks each. The middle one is not among the ranks that run at first."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
stage, states = dist.get_rank() // 8, torch.randn(1 << 15, 1 << 15, device="cuda")
if stage > 0:
    dist.recv(states, dist.get_rank() - 8)
if stage < 2:
    dist.send(states * 2, dist.get_rank() + 8)
print("stage", stage, "finished")
dist.destroy_process_group()
