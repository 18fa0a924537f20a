import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mine):
        everything = mine.new_empty(world, *mine.shape)
        dist.all_gather(list(everything), mine)
        return everything

    @staticmethod
    def backward(ctx, gradient):
        # fix: dist.all_reduce(gradient := gradient.contiguous())
        return gradient[rank]  # cause


model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 8, 8):
    x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
    optimizer.zero_grad()
    Gather.apply(model(x)).flatten(0, 1).logsumexp(0).mean().backward()
    optimizer.step()
