"""Whatever of torch's CUDA bindings is not replaced says so, on the CPU wheel and the CUDA wheel alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine.unsupported import refusing

_PREFIXES = ("_cuda_", "_nccl_", "_gds_")


@functools.cache
def _missing(name: str) -> Callable[..., Any]:
    if not name.startswith(_PREFIXES):
        raise AttributeError(f"module 'torch._C' has no attribute '{name}'")
    return refusing(f"torch._C.{name}")


def install() -> None:
    for name, member in list(vars(torch._C).items()):
        if name.startswith(_PREFIXES) and not isinstance(member, type):
            setattr(torch._C, name, _missing(name))
    torch._C.__getattr__ = _missing
