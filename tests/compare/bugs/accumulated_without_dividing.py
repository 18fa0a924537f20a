# ours: 4
# versus: 1
# gpus: 1
# says: exactly 4 times
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model, passes = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device), int(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    for inputs, targets in zip(x.chunk(passes), y.chunk(passes), strict=True):
        F.mse_loss(model(inputs), targets).backward()  # bug
        # fix: (F.mse_loss(model(inputs), targets) / passes).backward()
    optimizer.step()
