import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 2)
        self.register_buffer("frequencies", torch.arange(1.0, 7), persistent=False)

    def forward(self, x):
        return self.layer((x * self.frequencies).cos())


with torch.device("meta" if world > 1 else device):
    model = Model()
if world > 1:
    fully_shard(model).to_empty(device=device)  # cause
    model.layer.reset_parameters()
    # fix: model.frequencies.copy_(torch.arange(1.0, 7))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(0)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
