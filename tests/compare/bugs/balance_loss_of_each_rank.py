# after: https://github.com/microsoft/ltp-megatron-lm/pull/7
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


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.Parameter(0.3 * torch.randn(4, 8, 8))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        chosen = F.one_hot(scores.argmax(-1), 4).float()
        load = chosen.mean(0)  # cause
        # fix: dist.all_reduce(load, dist.ReduceOp.AVG)
        balance = 4 * (load * scores.mean(0)).sum()  # cause
        return torch.einsum("te,td,edh->th", scores * chosen, x, self.experts), balance


model = DDP(Mixture().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(4, 32, 8):
    x = batch.chunk(world)[rank].to(device)
    output, balance = model(x)
    loss = F.mse_loss(output, x) + 0.01 * balance
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
