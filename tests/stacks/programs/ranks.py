"""SyncBatchNorm, checkpointing, compilation and graphs on two ranks reach the state that one CPU process does.

The program ends in a bug of its own under FSDP, which must be blamed on its line.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("cpu:gloo,cuda:nccl")
torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
normed = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
batches = torch.randn(3, 8, 4)
shares = batches.chunk(2, dim=1)[rank].cuda()


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).float().square().mean().backward()
    optimizer.step()


def train(model, batches=shares):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        step(model, optimizer, batch)
    return model


def check(model, start=plain, tolerance=1e-5):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    expected = train(copy.deepcopy(start), batches).state_dict()
    torch.testing.assert_close(state, expected, atol=tolerance, rtol=0, check_device=False)


def fresh(start=plain):
    return copy.deepcopy(start).cuda()


def checkpointed():
    model = fresh()
    model[2] = checkpoint_wrapper(model[2])
    return model


def sharded(model, **options):
    for part in (*model[::2], model):
        fully_shard(part, **options)
    return model


check(train(DDP(nn.SyncBatchNorm.convert_sync_batchnorm(fresh(normed)), device_ids=[rank])), normed)
check(train(DDP(checkpointed(), device_ids=[rank], static_graph=True)))
check(train(torch.compile(DDP(fresh(), device_ids=[rank]))))
check(train(sharded(checkpointed(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))), tolerance=3e-3)
check(train(sharded(fresh(), offload_policy=CPUOffloadPolicy())))
wrapping = {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "device_id": rank}
check(train(FSDP(fresh(), mixed_precision=MixedPrecision(torch.float16), **wrapping)), tolerance=1e-3)
check(train(FSDP(copy.deepcopy(plain), cpu_offload=CPUOffload(True), use_orig_params=True, **wrapping)))

side, static, graph = torch.cuda.Stream(), shares[0].clone(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    model = DDP(fresh(), device_ids=[rank])
    for _ in range(11):  # DDP times its first ten steps, which a capture forbids
        step(model, torch.optim.SGD(model.parameters(), lr=0), static)
torch.cuda.current_stream().wait_stream(side)
with torch.cuda.graph(graph):
    step(model, torch.optim.SGD(model.parameters(), lr=0.1), static)
for share in shares:
    static.copy_(share)
    graph.replay()
check(model)

with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # as FSDP2 reduces, if it is given a divide factor
    dist.all_reduce(total := torch.full((2,), rank + 1.0, device="cuda"), dist._make_nccl_premul_sum(0.5))
graph.replay()
assert total.tolist() == [1.5, 1.5]

dist.barrier()
print("finished", flush=True)


class Masked(nn.Linear):
    def forward(self, x):
        mask = torch.ones(x.shape)  # finding: factory-without-device
        return super().forward(x * mask)


train(fully_shard(Masked(4, 2)))
