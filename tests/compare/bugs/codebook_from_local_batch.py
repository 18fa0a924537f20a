# after: https://github.com/espnet/espnet/pull/6284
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


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.register_buffer("sums", torch.randn(5, 4))
        self.register_buffer("sizes", torch.ones(5))

    def forward(self, x):
        z = self.encoder(x)
        codes = self.sums / self.sizes[:, None]
        nearest = torch.cdist(z.detach(), codes).argmin(1)
        chosen = F.one_hot(nearest, 5).float()
        sizes, sums = chosen.sum(0), chosen.T @ z.detach()  # cause
        # fix: dist.all_reduce(sizes)
        # fix: dist.all_reduce(sums)
        self.sizes.lerp_(sizes, 0.1)  # cause
        self.sums.lerp_(sums, 0.1)  # cause
        return F.mse_loss(z, codes[nearest])


model = DDP(Quantizer().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(4, 16, 6):
    optimizer.zero_grad()
    model(batch.chunk(world)[rank].to(device)).backward()
    optimizer.step()
