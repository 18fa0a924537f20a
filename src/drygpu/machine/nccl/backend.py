"""Makes torch.distributed believe in NCCL. The rest waits for the first group, which many programs never make."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from drygpu.machine.nccl.standin import TIMEOUT, ProcessGroupNCCL


def install() -> None:
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = TIMEOUT
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = torch._C._distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    original = c10d._new_process_group_helper

    @functools.wraps(original)
    def _new_process_group_helper(*arguments: Any, **named: Any) -> Any:
        from drygpu.machine.nccl import creation

        creation.install()
        given = dict(zip(original.__code__.co_varnames, arguments, strict=False)) | named
        return creation.new_group(given, lambda: original(*arguments, **named))

    c10d._new_process_group_helper = _new_process_group_helper
