"""Sharded training. Each way must give the weights that one CPU process gets from the whole batch."""

import copy
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device if os.environ.get("BOUND") else None)
rank, world = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cuda", (world,))

torch.manual_seed(0)
initial = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
batches = [torch.randn(4 * world, 8) for _ in range(3)]


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        model(share(batch)).square().mean().backward()
        optimizer.step()
    return model


def own(batch):
    return batch.chunk(world)[rank].to(device)


def check(model):
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close({name: value.cpu() for name, value in weights.items()}, expected)


def fresh():
    return copy.deepcopy(initial).to(device)


def sharded(model, mesh):
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return model


expected = dict(train(copy.deepcopy(initial), lambda batch: batch).state_dict())

check(train(FullyShardedDataParallel(fresh(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), device_id=device), own))
check(train(sharded(fresh(), init_device_mesh("cuda", (2, world // 2), mesh_dim_names=("copies", "shards"))), own))
check(trained := train(sharded(fresh(), mesh), own))

checkpoint.async_save(trained.state_dict(), checkpoint_id="saved").result()
restored = sharded(fresh(), mesh)
checkpoint.load(restored.state_dict(), checkpoint_id="saved")
check(restored)

plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
check(train(parallelize_module(fresh(), mesh, plan), lambda batch: batch.to(device)))
whole = torch.arange(40.0, device=device).view(5, 8)
moved = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).redistribute(mesh, [Replicate()])
assert torch.equal(moved.to_local(), whole)

for kind in (ScheduleGPipe, Schedule1F1B):
    torch.manual_seed(1)
    layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(world)))
    layer = copy.deepcopy(layers[rank]).to(device)
    schedule = kind(PipelineStage(layer, rank, world, device), world, loss_fn=nn.functional.mse_loss)
    inputs = [batches[0].to(device)] if rank == 0 else []
    schedule.step(*inputs, target=batches[1].to(device) if rank == world - 1 else None)
    nn.functional.mse_loss(layers(batches[0]), batches[1]).backward()
    batches_summed = 1 if hasattr(schedule, "scale_grads") else world  # torch 2.6 does not average the microbatches
    torch.testing.assert_close(layer.weight.grad.cpu(), layers[rank].weight.grad * batches_summed)

dist.destroy_process_group()
print("ok")
