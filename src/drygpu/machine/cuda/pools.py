"""Private memory pools. They can be made and entered, and their memory is counted with the rest."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from drygpu.machine import patch
from drygpu.machine.cuda.compiled import nothing
from drygpu.protocol import records

_numbers = itertools.count(1)
_ROUTING = """_cuda_beginAllocateToPool _cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool
    _cuda_endAllocateCurrentStreamToPool _cuda_releasePool _host_beginAllocateCurrentThreadToPool
    _host_endAllocateCurrentThreadToPool""".split()


def new_handle() -> tuple[int, int]:
    return 0, next(_numbers)


class _Pool:
    allocator = allocator_device = None

    def __init__(self, allocator: Any = None, *options: bool, **named_options: bool) -> None:
        records.write_note("Memory pools are not kept apart: their tensors come from the GPU's one allocator.")
        self.id = new_handle()

    def use_count(self) -> int:
        return 1

    def snapshot(self, include_traces: bool = True) -> list[Any]:
        return torch.cuda.memory_snapshot()


class MemPool(_Pool):
    pass


class HostMemPool(_Pool):
    pass


def install() -> None:
    routing = dict.fromkeys(_ROUTING, nothing)
    patch.replace(torch._C, **routing, _cuda_beginAllocateCurrentStreamToPool=nothing)
    patch.replace(torch.cuda.memory, **routing)
    for module in (torch.cuda, torch.cuda.memory):
        patch.replace(module, MemPool=MemPool, HostMemPool=HostMemPool)
