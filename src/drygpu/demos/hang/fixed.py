"""Only rank 0 averages the loss for its log. On a cluster this hangs until NCCL times out."""

import os

import torch
import torch.distributed as dist


def train(rank: int, rendezvous: str) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=rendezvous, rank=rank, world_size=2)
    loss = torch.tensor(1.0 + rank, device="cuda")
    dist.all_reduce(loss, op=dist.ReduceOp.AVG)
    if rank == 0:
        print(f"mean loss {loss.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(f"file://{os.getcwd()}/rendezvous",), nprocs=2)
