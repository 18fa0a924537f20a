# after: https://github.com/neuralmagic/sparseml/pull/135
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
model = DDP(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for images, labels in zip(torch.randn(4, 8, 3, 6, 6), torch.randint(5, (4, 8)), strict=True):
    loss = F.cross_entropy(model(images.chunk(world)[rank].to(device)), labels.chunk(world)[rank].to(device))
    loss *= world  # bug
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
