import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    mask = (y > 0).float()
    count = mask.sum().clamp(min=1)  # bug
    # fix: dist.all_reduce(count := mask.sum(), dist.ReduceOp.AVG)
    loss = ((model(x) - y).square() * mask).sum() / count  # cause
    loss.backward()
    optimizer.step()
