# after: https://github.com/pytorch/pytorch/issues/101343
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)).to(device)
# fix: matrices = {id(each) for each in model.parameters() if each.dim() > 1}
if world > 1:
    model = FSDP(model, use_orig_params=True)
matrices = {id(each) for each in model.parameters() if each.dim() > 1}  # bug
decayed = [each for each in model.parameters() if id(each) in matrices]
others = [each for each in model.parameters() if id(each) not in matrices]
groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=0.01)  # cause
for batch in torch.randn(4, 8, 12):
    x, y = batch.chunk(world)[rank].to(device).split([8, 4], 1)
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()
