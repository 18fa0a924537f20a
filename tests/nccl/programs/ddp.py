"""DDP in its many forms. The gradients must equal those of one CPU process on the whole batch."""

import contextlib
import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 80), *middle, nn.Tanh(), nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 1))


def compare(plain, model, optimizer=None, accumulate=1, **tolerance):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        optimizer.zero_grad()
        reference.zero_grad()
        for piece in range(accumulate):
            batch = torch.randn(4 * world, 6)
            plain(batch).square().mean().backward()
            with model.no_sync() if piece < accumulate - 1 else contextlib.nullcontext():
                model(batch.chunk(world)[rank].to(device)).square().mean().backward()
        for expected, actual in zip(plain.parameters(), model.parameters(), strict=True):
            if expected.grad is not None:
                torch.testing.assert_close(actual.grad.cpu(), expected.grad, **tolerance)
        optimizer.step()
        reference.step()


def wrap(plain, **options):
    return DDP(copy.deepcopy(plain).to(device), device_ids=[device.index], **options)


for options in ({}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.01}, {"static_graph": True}):
    compare(plain := network(), wrap(plain, **options))
compare(plain := network(), wrap(plain), accumulate=3)
compare(plain := network(), wrap(plain, process_group=dist.new_group(backend="gloo")))

plain = network()
plain[0].spare = nn.Parameter(torch.zeros(3))
compare(plain, wrap(plain, find_unused_parameters=True))

plain = network(nn.BatchNorm1d(80))
synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
compare(plain, wrap(synchronised), atol=1e-4, rtol=1e-3)

model = wrap(plain := network())
compare(plain, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9))

model = wrap(plain := network())
model.register_comm_hook(None, default_hooks.fp16_compress_hook)
compare(plain, model, atol=5e-3, rtol=5e-2)

model = wrap(plain := network())
state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4 * world, start_powerSGD_iter=2)
model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
compare(plain, model, atol=0.05, rtol=0.05)

model = wrap(network(nn.BatchNorm1d(80)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(rank)
for _ in range(2):
    with model.join():
        for _ in range(2 + 2 * rank):
            optimizer.zero_grad()
            model(torch.randn(4, 6, device=device)).square().mean().backward()
            optimizer.step()
dist.all_gather(weights := [torch.empty(80, 6, device=device) for _ in range(world)], model.module[0].weight.data)
assert torch.equal(weights[0], weights[-1])

dist.destroy_process_group()
print("ok")
