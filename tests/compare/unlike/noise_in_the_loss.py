# says: random numbers that each rank draws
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
model = DDP(nn.Linear(6, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
output = model(torch.randn(8, 6).chunk(world)[rank].to(device))
F.mse_loss(output, torch.randn_like(output)).backward()
optimizer.step()
