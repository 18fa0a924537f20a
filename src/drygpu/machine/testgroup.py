"""The process group that a test marked `drygpu` finds ready. Importing this does not import torch."""

from __future__ import annotations


def join(rank: int) -> None:
    import torch.distributed

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")


def leave() -> None:
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
