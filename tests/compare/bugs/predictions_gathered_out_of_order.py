# after: https://github.com/open-mmlab/mmpretrain/issues/173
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
inputs = torch.randn(96, 6)
labels = inputs[:, :3].argmax(1)
train, test = TensorDataset(inputs[:64], labels[:64]), TensorDataset(inputs[64:])
model = DDP(nn.Linear(6, 3).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
for x, y in DataLoader(train, batch_size=8, sampler=DistributedSampler(train)):
    optimizer.zero_grad()
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()
with torch.no_grad():
    loader = DataLoader(test, batch_size=8, sampler=DistributedSampler(test, shuffle=False))  # cause
    mine = torch.cat([model(x.to(device)).argmax(1) for (x,) in loader])
parts = [torch.empty_like(mine) for _ in range(world)]
dist.all_gather(parts, mine)  # cause
predictions = torch.cat(parts)  # bug
# fix: predictions = torch.stack(parts, 1).flatten()
if rank == 0:
    print("accuracy", (predictions.cpu() == labels[64:]).float().mean().item())
