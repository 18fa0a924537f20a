# runs: 3
import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(64, 6), torch.randn(64, 2))
model, passes = DDP(nn.Linear(6, 2).to(device)), 4 // world
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for number, (x, y) in enumerate(DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset)), 1):
    with model.no_sync() if number % passes else contextlib.nullcontext():
        (F.mse_loss(model(x.to(device)), y.to(device)) / passes).backward()
    if number % passes == 0:
        optimizer.step()
        optimizer.zero_grad()
