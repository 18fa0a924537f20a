"""python -m conformance.oracle -m conformance.oracle.one_rank WORLD_SIZE SCRIPT [ARGUMENTS...]

Runs rank 0 of a job on the real allocator, FSDP and ProcessGroupNCCL. The other ranks never start.
"""

import os
import runpy
import sys

import torch
import torch.distributed as dist


def main(world_size: int, command: list[str]) -> None:
    os.environ.update(
        RANK="0",
        LOCAL_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(min(world_size, torch.cuda.device_count())),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="1",
        TORCH_NCCL_RANKS_PER_ROOT=str(world_size),  # with one root, rank 0 waits for no other rank's identifier
    )
    vars(sys.modules["torch.distributed.rendezvous"])["_create_c10d_store"] = lambda *_, **__: dist.HashStore()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    main(int(sys.argv[1]), sys.argv[2:])
