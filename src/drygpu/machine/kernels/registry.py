"""The list of host functions that stand in for CUDA kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from drygpu.machine import core
from drygpu.machine.rules.dtypes import REDUCED
from drygpu.protocol import records

aten = torch.ops.aten


class Substitute(NamedTuple):
    function: Callable[..., Any]
    dtypes: Collection[torch.dtype] | None  # it is used when the first tensor has one of these; None means always


SUBSTITUTES: dict[str, Substitute] = {}  # by operator


def substitute(
    name: str, *, out: str | None = None, dtypes: Collection[torch.dtype] | None = None
) -> Callable[[core.Function], core.Function]:
    """Compute an operator, and its `out` overload, with this function.

    The core checks the devices, passes CPU aliases and adopts the results. torch leaves out arguments that have
    their default, so the function's defaults must be the schema's. Each tensor that the function makes must name its
    device, because the program may have set a CUDA default tensor type.
    """

    def register(function: core.Function) -> core.Function:
        def into(*args: Any, **kwargs: Any) -> torch.Tensor:
            target = kwargs.pop("out")
            result = function(*args, **kwargs)
            if target.dtype != result.dtype:
                raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {target.dtype} instead")
            return target.resize_(result.shape).copy_(result)

        SUBSTITUTES[name] = Substitute(function, dtypes)
        if out:
            SUBSTITUTES[out] = Substitute(into, dtypes)
        return function

    return register


def reporting_faults(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Report an error as a fault of drygpu's, unless it is of a class with which kernels refuse bad arguments."""

    def compute(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, Warning):
            raise
        except Exception:
            records.write_fault(f"computing aten::{name}")
            raise

    return compute


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the dtype that CUDA accumulates in, which is float32 for half precision."""
    return tensor.float() if tensor.dtype in REDUCED else tensor


def next_seed() -> int:
    """Advance the current GPU's generator, for an operator that takes no generator argument."""
    return core.native.draw_seed() >> 1  # so that it fits an int64 tensor


def keep_mask(like: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """Which elements dropout keeps."""
    mask = torch.empty_like(like, dtype=torch.bool)
    core.native.fill_keep_mask(mask.data_ptr(), mask.numel(), 1 - p, seed)
    return mask


def masked(x: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    # The CPU converts bytes much faster than booleans.
    return mask.view(torch.uint8).to(x.dtype).mul_(x).mul_(scale)


def dropped(x: torch.Tensor, mask: torch.Tensor, p: float) -> torch.Tensor:
    return masked(x, mask, 1 / (1 - p) if p < 1 else 0)
