"""The settings of PYTORCH_CUDA_ALLOC_CONF. The ledger replays two of them, and the report names any other."""

from __future__ import annotations

import os
import re

import torch

from drygpu.gpu_models import MIB
from drygpu.machine import core, patch
from drygpu.protocol import records

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch takes the first that is set
_REPLAYED = ("expandable_segments", "max_split_size_mb")

chosen: dict[str, str] = {}
_has_read_variable = False


def install() -> None:
    core.on_first_use(lambda device: _read_variable())
    patch.replace(torch._C, _cuda_cudaCachingAllocator_set_allocator_settings=_apply)
    patch.observe(torch._C, "_accelerator_setAllocatorSettings", after=lambda caller, result, text: _apply(text))


def _read_variable() -> None:
    """The variable is read at the first allocation, as in torch, because programs set it after `import torch`."""
    global _has_read_variable
    if not _has_read_variable:
        _has_read_variable = True
        _apply(next((os.environ[name] for name in _VARIABLES if name in os.environ), ""))


def _apply(text: str) -> None:
    _read_variable()
    chosen.update(re.findall(r"(\w+):(\[.*?\]|[^,]*)", text.replace(" ", "")))
    largest_split = chosen.get("max_split_size_mb", "")
    expands = chosen.get("expandable_segments") == "True"
    core.native.configure_allocator(expands, int(largest_split) * MIB if largest_split.isdecimal() else 0)
    for name, value in chosen.items():
        if name not in _REPLAYED and not name.startswith("pinned_") and value != "native":
            records.write_note(f"The allocator's setting {name} is not replayed, so reserved memory may differ.")
