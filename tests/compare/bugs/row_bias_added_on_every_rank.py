# after: https://github.com/Wenyueh/MinivLLM/issues/80
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, partial):
        total = partial.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter((0.3 * torch.randn(16, 8)).chunk(world, 0)[rank].clone())
        self.down = nn.Parameter((0.3 * torch.randn(8, 16)).chunk(world, 1)[rank].clone())
        self.bias = nn.Parameter(0.1 * torch.randn(8))

    def forward(self, x):
        hidden = F.gelu(F.linear(x, self.up))
        return Reduce.apply(F.linear(hidden, self.down, self.bias))  # bug
        # fix: return Reduce.apply(F.linear(hidden, self.down)) + self.bias


model = Block().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(4, 8, 8).to(device):
    optimizer.zero_grad()
    F.mse_loss(model(x), x).backward()
    optimizer.step()
