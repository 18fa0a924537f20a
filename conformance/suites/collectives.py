"""Calls of torch.distributed on an NCCL group of one rank: what is accepted, and which exception refuses the rest.

On the oracle, accepted means accepted by ProcessGroupNCCL's host code. NCCL itself is a stub there, so calls that
only it would refuse, or that would overrun a buffer, are left out.
"""

from __future__ import annotations

import datetime
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from conformance.verdicts import Verdicts, in_workers, same_outcome, verdict_of

_DTYPES = "bool uint8 int16 uint16 uint32 uint64 complex64 float8_e4m3fn float8_e5m2fnuz float8_e8m0fnu bfloat16"
_WITH_EACH_DTYPE = """all_reduce(X) reduce(X,0) broadcast(X,0) all_gather([X],X) all_gather_into_tensor(X,X)
    all_to_all_single(X,X) all_to_all([X],[X])"""
_ONLY_NCCL_REFUSES = (
    "dist.all_reduce(z(4,dt=torch.float8_e4m3fn))",
    "dist.reduce(z(4,dt=torch.float8_e4m3fn),0)",
    "dist.reduce(z(4,dt=torch.float8_e5m2fnuz),0)",
)

scores = same_outcome("outcome and class")


def _tensor(*shape: int, dt: torch.dtype = torch.float32, d: str = "cuda:0") -> torch.Tensor:
    return torch.empty(shape, dtype=dt, device=d)


def _coalesced(calls: Callable[[], object]) -> None:
    with dist._coalescing_manager(device=torch.device("cuda")):
        calls()


def _group_under(**variables: str) -> None:
    os.environ.update(variables)
    dist.new_group([0])


def _run(call: str) -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    names = {"torch": torch, "dist": dist, "R": dist.ReduceOp, "datetime": datetime, "z": _tensor}
    names |= {"strided": lambda size: _tensor(2 * size)[::2], "coalesced": _coalesced, "group_under": _group_under}
    eval(call, names)
    torch.cuda.synchronize()


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    tensors = [f"z(4,dt=torch.{dtype})" for dtype in _DTYPES.split()]
    calls = [f"dist.{call.replace('X', tensor)}" for tensor in tensors for call in _WITH_EACH_DTYPE.split()]
    calls += Path(__file__).with_suffix(".txt").read_text().splitlines()
    calls = [call for call in calls if is_wanted(call) and call not in _ONLY_NCCL_REFUSES]
    return in_workers(
        {call: functools.partial(verdict_of, functools.partial(_run, call)) for call in calls}, alone=True
    )
