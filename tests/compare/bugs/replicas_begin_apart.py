# says: on one rank than on another
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
# fix: torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)  # cause
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(0)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    optimizer.step()
