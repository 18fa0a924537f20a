"""Calls that grow with `n`: the smallest `n` that CUDA refuses, found by bisection, and its exception's class.

The tensors run to many gigabytes. The oracle never touches them. Under drygpu they are meta tensors, and each
operator is put to the rule that would judge it on a virtual GPU.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.verdicts import ON_ORACLE, Verdicts, in_workers, outcome, same_outcome, verdict_of

_SMALLEST, _LARGEST = 8, 1 << 33  # a tensor of more elements, with its result and gradients, fits no GPU

# z() makes a tensor, last() makes one in channels-last order, and back() runs backward from a result.
_FORWARD = """
F.fractional_max_pool2d(z(n, 1, 4, 4), 2, 2)
F.fractional_max_pool2d(z(1, n, 4, 4), 2, 2)
F.fractional_max_pool2d(z(n, 4, 4), 2, 2)
F.fractional_max_pool3d(z(n, 1, 4, 4, 4), 2, 2)
F.fractional_max_pool3d(z(1, n, 4, 4, 4), 2, 2)
F.avg_pool1d(z(n, 4, 16), 2)
F.avg_pool2d(z(n, 4, 16, 16), 2)
F.avg_pool2d(last(n, 4, 16, 16), 2)
F.pdist(z(n, 2))
torch.cdist(z(n, 2), z(1000, 2), 1.0)
torch.cdist(z(n, 20, 2), z(n, 20, 2))
torch.cdist(z(n, 64), z(10, 64), 1.0)
F.pad(z(n, 4, 64), (2, 2), "reflect")
F.pad(z(2, 4, n), (2, 2), "reflect")
F.pad(z(n, 4, 16, 16), (2, 2, 2, 2), "reflect")
F.pad(z(n, 4, 8, 8, 8), (2, 2, 2, 2, 2, 2), "reflect")
F.pad(z(n, 4, 64), (2, 2), "replicate")
F.pad(z(n, 4, 16, 16), (2, 2, 2, 2), "replicate")
F.pad(z(n, 4, 8, 8, 8), (2, 2, 2, 2, 2, 2), "replicate")
F.interpolate(z(n, 4, 64), scale_factor=2)
F.interpolate(z(n, 4, 64), scale_factor=0.5, mode="nearest-exact")
F.interpolate(z(n, 4, 64, 64), scale_factor=2)
F.interpolate(z(n, 4, 64, 64), scale_factor=0.5)
F.interpolate(last(n, 4, 64, 64), scale_factor=2)
F.interpolate(last(n, 4, 64, 64), scale_factor=0.5, mode="nearest-exact")
F.interpolate(z(n, 4, 16, 16, 16), scale_factor=2)
F.interpolate(z(n, 4, 16, 16, 16), scale_factor=0.5)
F.interpolate(z(n, 4, 64), scale_factor=2, mode="linear")
F.interpolate(z(n, 4, 64, 64), scale_factor=2, mode="bilinear")
F.interpolate(last(n, 4, 64, 64), scale_factor=2, mode="bilinear")
F.interpolate(last(n, 16, 64, 64), scale_factor=2, mode="bilinear")
F.interpolate(last(n, 16, 64, 64), scale_factor=0.5, mode="bilinear")
F.interpolate(z(n, 4, 64, 64), scale_factor=2, mode="bicubic")
F.interpolate(z(n, 4, 16, 16, 16), scale_factor=2, mode="trilinear")
F.interpolate(z(1, 3, n, n), (8, 8), mode="bilinear", antialias=True)
F.interpolate(z(1, 3, n, 8), (8, 8), mode="bilinear", antialias=True)
F.interpolate(z(1, 3, 8, n), (8, 8), mode="bilinear", antialias=True)
F.interpolate(z(1, 3, n, n), (8, 8), mode="bicubic", antialias=True)
F.interpolate(z(1, 3, n, n).double(), (8, 8), mode="bilinear", antialias=True)
F.interpolate(z(1, 3, n, n).half(), (8, 8), mode="bilinear", antialias=True)
F.interpolate(z(1, 3, n, n), (224, 224), mode="bilinear", antialias=True, align_corners=True)
""".strip().splitlines()
_CALLS = [*_FORWARD, *(f"back({call})" for call in _FORWARD if "fractional_max_pool3d" not in call)]  # no meta kernel

scores = same_outcome("the first size that is refused")


class _Judge(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from drygpu.machine.rules import limits
        from drygpu.machine.rules.call import Call

        kwargs = kwargs or {}
        rest = (kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :])
        limits.check(Call(op.name(), [*args, *rest]))
        return op(*args, **kwargs)


def _attempt(call: str, n: int) -> str:
    def z(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device="cuda" if ON_ORACLE else "meta", requires_grad=True)

    def last(batch: int, channels: int, *rest: int) -> torch.Tensor:
        return z(batch, *rest, channels).movedim(-1, 1)

    def back(result: torch.Tensor) -> None:
        result.backward(torch.empty_like(result))

    def run() -> None:
        with contextlib.nullcontext() if ON_ORACLE else _Judge():
            eval(call, {"torch": torch, "F": torch.nn.functional, "n": n, "z": z, "last": last, "back": back})

    return outcome(verdict_of(run))


def _first_refused(call: str) -> str:
    """Only sizes at which the largest operand stays under `_LARGEST` elements are tried."""
    accepted = refused = _SMALLEST
    while (error := _attempt(call, refused)) == "ok":
        # Small steps at the end, since a count that overflows 32 bits may look legal again.
        accepted, refused = refused, refused * (16 if _largest_operand(call, refused) < 1 << 16 else 5) // 4
        if _largest_operand(call, refused) > _LARGEST:
            return "ok at every size"
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        if (verdict := _attempt(call, middle)) == "ok":
            accepted = middle
        else:
            refused, error = middle, verdict
    return "ok at every size" if error == "OutOfMemoryError" else f"ok below {refused}, then {error}"


def _largest_operand(call: str, n: int) -> int:
    shapes = re.findall(r"\b(?:z|last)\(([^)]*)\)", call)
    return max(math.prod(int(size) for size in shape.replace("n", str(n)).split(",")) for shape in shapes)


def record(is_wanted: Callable[[str], object]) -> Verdicts:
    os.environ.update(ORACLE_LARGE="1", ORACLE_MEMORY_MIB=str(1 << 20), PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return in_workers({call: functools.partial(_first_refused, call) for call in _CALLS if is_wanted(call)})
