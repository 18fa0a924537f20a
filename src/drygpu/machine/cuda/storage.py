"""CUDA storages. The CPU wheel compiles their constructor out, and the CUDA wheel's goes to the driver."""

from __future__ import annotations

from typing import Any

import torch

from drygpu.machine import core, patch, values

_base = torch._C.StorageBase


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new(cls: type, *args: Any, **options: Any) -> Any:
    device = options.get("device")
    is_plain_host_call = list(map(type, args)) == [int] and options.keys() <= {"device"}
    if values.shapes_only and is_plain_host_call and str(device or "cpu") == "cpu":
        device = "cpu"  # it may receive a copy of a hollow storage, and only a tensor's memory can be marked hollow
    elif device is None or torch.device(device).type != "cuda":
        return _base.__new__(cls, *args, **options)
    content = args[0] if args else 0
    with torch.utils._python_dispatch._disable_current_modes():
        make = torch.empty if isinstance(content, int) else torch.tensor
        return make(content, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if not storage.is_cuda:
        return _base.resize_(storage, size)
    if size < 0:
        raise RuntimeError(f"Requested storage size ({size}) cannot be represented as a size_t")
    core.native.resize(storage._cdata, size)
    return storage


def install() -> None:
    patch.replace(torch.UntypedStorage, __new__=staticmethod(_new), resize_=_resize)
