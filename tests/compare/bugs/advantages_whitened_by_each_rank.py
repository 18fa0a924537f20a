# after: https://github.com/THUDM/slime/pull/2235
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


def whiten(values):
    mean, spread = values.mean(), values.std()  # bug
    # fix: everything = values.new_empty(world * len(values))
    # fix: dist.all_gather(list(everything.chunk(world)), values)
    # fix: mean, spread = everything.mean(), everything.std()
    return (values - mean) / (spread + 1e-8)  # cause


policy = DDP(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(device))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
for rollout in zip(torch.randn(4, 16, 6), torch.randint(3, (4, 16)), torch.rand(4, 16), strict=True):
    states, actions, returns = (each.chunk(world)[rank].to(device) for each in rollout)
    taken = policy(states).log_softmax(-1).gather(1, actions[:, None])[:, 0]
    loss = -(taken * whiten(returns)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
