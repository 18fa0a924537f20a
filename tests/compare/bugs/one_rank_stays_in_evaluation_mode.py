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
model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 2)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    model.eval()  # cause
    model.train(rank == 0)  # bug
    # fix: model.train()
