"""Sharded training and plain collectives on 1,024 ranks, and then a collective on rank 0 alone."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert (int(os.environ["GROUP_RANK"]), int(os.environ["LOCAL_RANK"]), size) == (*divmod(rank, 8), 1024)
torch.cuda.set_device(rank % 8)
dist.init_process_group("nccl")

count = torch.tensor([1, rank == 0], device="cuda")
dist.all_reduce(count)
assert count.tolist() == [1024, 1]
dist.all_gather_object(names := [None] * size, f"rank {rank}")
assert (names[:3], names[-1]) == (["rank 0", "rank 1", "rank 1"], "rank 1023")
dist.broadcast_object_list(settings := [f"from {rank}"], group=dist.new_group(backend="gloo"))
assert settings == ["from 0"]
block, following = torch.full((4,), 5, device="cuda"), torch.empty(4, dtype=torch.long, device="cuda")
ring = [dist.P2POp(dist.isend, block, (rank + 1) % size), dist.P2POp(dist.irecv, following, (rank - 1) % size)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert following.tolist() == [5] * 4

with torch.device("cuda"):
    model = nn.Sequential(*(nn.Linear(32768, 32768) for _ in range(3)))
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
loss = model(torch.randn(64, 32768, device="cuda")).mean()
loss.backward()
optimizer.step()
dcp.save(model.state_dict(), checkpoint_id="sharded")
print("finished", flush=True)

if rank == 0:  # cause
    dist.all_reduce(loss.detach())
    print(loss.item())
dist.barrier()
