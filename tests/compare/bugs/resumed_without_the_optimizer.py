# ours: 2 4
# versus: 4
import io
import os
import sys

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
batches, saved, done = torch.randn(4, 8, 8), None, 0
for end in map(int, sys.argv[1:]):
    model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if saved:
        state = torch.load(io.BytesIO(saved.getvalue()), map_location=device)
        model.load_state_dict(state["model"])  # cause
        # fix: optimizer.load_state_dict(state["optimizer"])
    for batch in batches[done:end]:
        x, y = batch.chunk(world)[rank].to(device).split([6, 2], 1)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    saved, done = io.BytesIO(), end
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, saved)
