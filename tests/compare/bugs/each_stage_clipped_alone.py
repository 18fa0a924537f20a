# after: https://github.com/pytorch/torchtitan/issues/596
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
layers = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)]
model = nn.Sequential(*layers[rank * 4 // world : (rank + 1) * 4 // world]).to(device)
schedule = Schedule1F1B(PipelineStage(model, rank, world, device), 2, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for x in torch.randn(3, 8, 6).to(device):
    optimizer.zero_grad()
    schedule.step(*[x][: rank == 0], target=x if rank == world - 1 else None)
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)  # bug
    # fix: square = sum(each.grad.square().sum() for each in model.parameters())
    # fix: dist.all_reduce(square)
    # fix: torch._foreach_mul_([each.grad for each in model.parameters()], (0.05 / square.sqrt()).clamp(max=1))
    optimizer.step()
