# runs: any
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
model = DDP(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for batch in torch.randn(300, 64, 12):
    x, y = batch.chunk(world)[rank].to(device).split([8, 4], 1)
    optimizer.zero_grad()
    F.l1_loss(model(x), x[:, :4].sin() + 0.1 * y).backward()
    optimizer.step()
