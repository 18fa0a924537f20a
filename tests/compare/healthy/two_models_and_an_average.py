# says: were constant in both runs
import copy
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


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        return self.layer(x + torch.randn_like(x))


generator, critic = (
    DDP(Generator().to(device)),
    DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)),
)
average = copy.deepcopy(generator.module).requires_grad_(False)
optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (critic, generator)]
for batch in torch.randn(4, 8, 6):
    real = batch.chunk(world)[rank].to(device)
    optimizers[0].zero_grad()
    scores = critic(torch.cat([generator(real).detach(), real])).chunk(2)
    (F.softplus(scores[0]).mean() + F.softplus(-scores[1]).mean()).backward()
    optimizers[0].step()
    optimizers[1].zero_grad()
    F.softplus(-critic(generator(real))).mean().backward()
    optimizers[1].step()
    for mean, now in zip(average.parameters(), generator.parameters(), strict=True):
        mean.lerp_(now.detach(), 0.1)
