# after: https://github.com/huggingface/sentence-transformers/pull/3817
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
encoder = DDP(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 8)).to(device))
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
for batch in torch.randn(4, 16, 2, 12):
    queries, keys = F.normalize(encoder(batch.chunk(world)[rank].to(device)), dim=-1).unbind(1)
    scores = queries @ torch.cat(all_gather(keys.contiguous())).T
    targets = torch.arange(len(queries), device=device)  # bug
    # fix: targets = torch.arange(len(queries), device=device) + rank * len(queries)
    loss = F.cross_entropy(scores, targets)  # cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
