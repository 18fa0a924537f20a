# says: only `parameter 1`
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device))
temperature = nn.Parameter(torch.ones((), device=device))  # cause
optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    F.mse_loss(model(x) * temperature, y).backward()
    # fix: dist.all_reduce(temperature.grad, dist.ReduceOp.AVG)
    optimizer.step()
