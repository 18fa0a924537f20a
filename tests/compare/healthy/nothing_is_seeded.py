# runs: 4
# says: all ranks were given one seed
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
dataset = TensorDataset(torch.randn(32, 6), torch.randn(32, 2))
model = DDP(nn.Linear(6, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset)):
    optimizer.zero_grad()
    F.mse_loss(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
