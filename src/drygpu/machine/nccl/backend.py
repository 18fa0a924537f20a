"""Makes NCCL available in torch.distributed. The rest is installed with the first group, as many programs make none."""

from __future__ import annotations

import functools
import inspect
import json
import pickle
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from drygpu.machine import patch
from drygpu.machine.nccl.standin import TIMEOUT, ProcessGroupNCCL
from drygpu.protocol import records


def install() -> None:
    bindings = torch._C._distributed_c10d
    patch.replace(c10d, _NCCL_AVAILABLE=True)
    for module in (c10d, dist.constants):
        patch.replace(module, default_pg_nccl_timeout=TIMEOUT)
    for module in (c10d, dist, bindings):
        patch.add(module, ProcessGroupNCCL=ProcessGroupNCCL)
    patch.add(
        bindings,
        _hash_tensors=_hash_tensors,
        _dump_nccl_trace=lambda *args, **kwargs: pickle.dumps(_flight_record()),
        _dump_nccl_trace_json=lambda *args, **kwargs: json.dumps(_flight_record()).encode(),
    )
    patch.wrap(c10d, "_new_process_group_helper", _following_new_groups)


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """torch logs this for object collectives in debug mode. Its own function would ask the driver for the bytes."""
    return zlib.crc32(b"".join(bytes(tensor.cpu().flatten().view(torch.uint8).tolist()) for tensor in tensors))


def _flight_record() -> dict[str, Any]:
    records.write_note("NCCL's flight recorder is not emulated: its dump has no entries.")
    return {"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": []}


def _following_new_groups(original: Any) -> Any:
    @functools.wraps(original)
    def _new_process_group_helper(*arguments: Any, **named: Any) -> Any:
        from drygpu.machine.nccl import creation

        creation.install()
        given = inspect.signature(original).bind(*arguments, **named).arguments
        return creation.new_group(given, lambda: original(*arguments, **named))

    return _new_process_group_helper
