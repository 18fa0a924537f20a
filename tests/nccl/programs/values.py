"""Every call of torch.distributed, against what plain arithmetic says. Any number of ranks, a GPU each."""

import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
ranks = range(world)
after, before = (rank + 1) % world, (rank - 1) % world


def of(number, size=6):
    return torch.arange(size, dtype=torch.float32) + 10 * number + 1


def mine(size=6):
    return of(rank, size).to(device)


def blank(*shape):
    return torch.full(shape, -1.0, device=device)


def same(actual, expected):
    assert actual.device == device
    torch.testing.assert_close(actual.cpu(), expected)


def reductions():
    for size in (0, 6, 300_001):  # nothing, inside a message, and through a file in several chunks
        stacked = torch.stack([of(number, size) for number in ranks])
        wanted = {"SUM": stacked.sum(0), "AVG": stacked.mean(0), "MAX": stacked[-1], "MIN": stacked[0]}
        for name, expected in (wanted | {"PRODUCT": stacked.prod(0)}).items():
            dist.all_reduce(tensor := mine(size), getattr(ReduceOp, name))
            same(tensor, expected)
    total = sum(of(number) for number in ranks)
    dist.all_reduce(tensor := mine(), dist._make_nccl_premul_sum(0.5))
    same(tensor, total / 2)
    dist.reduce(tensor := mine(), dst=world - 1)
    same(tensor, total if rank == world - 1 else of(rank))
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.complex64):
        dist.all_reduce(tensor := mine().to(dtype))
        same(tensor, total.to(dtype))
    dist.all_reduce(tensor := torch.tensor([rank == 0, False, True], device=device))
    same(tensor, torch.tensor([True, False, True]))
    dist.all_reduce(tensor := torch.tensor(7 + rank, device=device), ReduceOp.AVG)
    same(tensor, torch.tensor(sum(7 + number for number in ranks) // world))
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):  # NCCL reduces float8 from Hopper on
        dist.all_reduce(tensor := torch.ones(3, device=device).to(torch.float8_e4m3fn))
    same(tensor.float(), torch.full((3,), float(world)))
    dist.all_reduce(tensor := mine(24).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last))
    same(tensor, sum(of(number, 24) for number in ranks).view(1, 2, 3, 4))


def gathering():
    for size in (6, 5000):
        everyone = torch.stack([of(number, size) for number in ranks])
        dist.broadcast(tensor := mine(size), src=world - 1)
        same(tensor, everyone[-1])
        dist.all_gather(pieces := [blank(size) for _ in ranks], mine(size))
        same(torch.stack(pieces), everyone)
        dist.all_gather_into_tensor(tensor := blank(world, size), mine(size))
        same(tensor, everyone)
        dist.gather(mine(size), pieces := [blank(size) for _ in ranks] if rank == 0 else None, dst=0)
        if rank == 0:
            same(torch.stack(pieces), everyone)
        dist.scatter(tensor := blank(size), list(everyone.to(device)) if rank == 0 else None, src=0)
        same(tensor, everyone[rank])
        dist.reduce_scatter(tensor := blank(size), list(everyone.to(device) * (rank + 1)))
        same(tensor, everyone[rank] * sum(number + 1 for number in ranks))
        dist.reduce_scatter_tensor(tensor := blank(size), everyone.to(device) * (rank + 1), ReduceOp.MAX)
        same(tensor, everyone[rank] * world)
        dist.all_to_all(pieces := [blank(size) for _ in ranks], [mine(size) * number for number in ranks])
        same(torch.stack(pieces), everyone * rank)
    dist.all_gather(pieces := [blank(number + 1) for number in ranks], mine(rank + 1))
    same(torch.cat(pieces), torch.cat([of(number, number + 1) for number in ranks]))
    sent = [number + 1 for number in ranks]
    dist.all_to_all_single(tensor := blank(world * (rank + 1)), mine(sum(sent)), [rank + 1] * world, sent)
    same(tensor, torch.cat([of(number, sum(sent)).split(sent)[rank] for number in ranks]))
    dist.all_to_all_single(tensor := blank(world), mine(world))
    same(tensor, torch.stack([of(number, world)[rank] for number in ranks]))


def objects():
    dist.all_gather_object(gathered := [None] * world, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * number} for number in ranks]
    dist.broadcast_object_list(items := [rank, "text"], src=world - 1)
    assert items == [world - 1, "text"]
    dist.gather_object(rank, gathered := [None] * world if rank == 0 else None, dst=0)
    assert rank or gathered == list(ranks)
    dist.scatter_object_list(items := [None], [f"for {number}" for number in ranks], src=0)
    assert items == [f"for {rank}"]


def point_to_point():
    buffer = torch.stack([mine(5000), blank(5000)])  # a halo: one slice leaves while another arrives
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, buffer[1], before), dist.P2POp(dist.isend, buffer[0], after)]
    ):
        work.wait()
    same(buffer[1], of(before, 5000))
    if rank == 0 and world > 1:
        dist.send(mine(), 1, tag=1)
        dist.isend(mine() * 2, 1, tag=2).wait()
        dist.send_object_list(["hello"], 1)
    elif rank == 1:
        work = dist.irecv(first := blank(6), 0, tag=2)  # NCCL ignores tags
        dist.recv(second := blank(6), 0, tag=1)
        while not work.is_completed():
            pass
        same(torch.stack([first, second]), torch.stack([of(0), of(0) * 2]))
        dist.recv_object_list(items := [None], 0)
        assert items == ["hello"]


def asynchronous():
    tensors = [mine() * step for step in range(50)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    total = sum(of(number) for number in ranks)
    same(torch.stack(tensors), torch.stack([total * step for step in range(50)]))
    same(dist.all_reduce(mine(), async_op=True).get_future().then(lambda done: done.value()[0] + 1).wait(), total + 1)
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        dist.all_reduce(first := mine())
        dist.all_reduce(second := mine(3))
    manager.wait()
    same(torch.cat([first, second]), torch.cat([total, total[:3]]))
    group = dist.group.WORLD
    same(functional.all_reduce(mine(), "avg", group) + 0, total / world)
    same(functional.all_gather_tensor(mine(), 0, group) + 0, torch.cat([of(number) for number in ranks]))
    same(functional.reduce_scatter_tensor(mine(world), "sum", 0, group) + 0, total[rank : rank + 1])


def groups():
    evens = dist.new_group(list(ranks[::2]))
    if rank % 2 == 0:
        dist.all_reduce(tensor := mine(), group=evens)
        same(tensor, sum(of(number) for number in ranks[::2]))
        dist.broadcast(tensor := mine(), src=ranks[::2][-1], group=evens)
        same(tensor, of(ranks[::2][-1]))
        dist.destroy_process_group(evens)
    on_gloo = dist.new_group(backend="gloo")
    dist.all_reduce(tensor := mine(), group=on_gloo)
    same(tensor, sum(of(number) for number in ranks))
    dist.all_gather(pieces := [blank(6) for _ in ranks], mine(), group=on_gloo, async_op=True).wait()
    same(torch.stack(pieces), torch.stack([of(number) for number in ranks]))
    dist.monitored_barrier(on_gloo)
    # NCCL only enqueues, so a rank may go on to gloo before the others have made the call.
    tensor = mine()
    if rank == 0:
        dist.all_reduce(tensor)
    dist.barrier(on_gloo)
    if rank != 0:
        dist.all_reduce(tensor)
    same(tensor, sum(of(number) for number in ranks))


for check in (reductions, gathering, objects, point_to_point, asynchronous, groups):
    check()
    dist.barrier()
dist.destroy_process_group()

for number, (backend, bound) in enumerate([("cpu:gloo,cuda:nccl", None), (None, None), ("nccl", device)]):
    store = dist.FileStore(f"store{number}", world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, device_id=bound)
    dist.all_reduce(tensor := mine(), ReduceOp.AVG)
    same(tensor, sum(of(number) for number in ranks) / world)
    if backend and "gloo" in backend:
        dist.all_reduce(count := torch.ones(1))
        assert count == world
    if bound:
        half = dist.split_group(split_ranks=[list(ranks[:1]), list(ranks[1:])] if world > 1 else [[0]])
        dist.all_reduce(tensor := mine(), group=half)
        same(tensor, sum(of(number) for number in ranks[1:]) if rank else of(0))
        dist.barrier(dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
print("ok")
