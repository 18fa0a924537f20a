"""The operator that first made inf or NaN in half precision. The core follows its result, and only a loss counts.

An overflow that a mask or a softmax absorbs never gets there, nor does one in a step that a gradient scaler skips.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from drygpu import usercode
from drygpu.findings import Finding, Location
from drygpu.machine import backward, core
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol import records

_SCALING = ("mul", "mul_")
_LOSS = re.compile(r"(_loss(2d)?(_forward)?|_cross_entropy)$")


class Overflow(NamedTuple):
    operator: str
    dtype: str
    lines: tuple[Location, ...]  # the user's, innermost first
    phase: str  # a key of _FIXES


_FIXES = {
    "forward pass": 'Compute this part in float32: call .float() on its inputs, under torch.autocast("cuda", '
    "enabled=False) if autocast is on. If float32 gives NaN too, the inputs are outside the operator's domain.",
    "backward pass": "Scale the loss with torch.amp.GradScaler, which skips such steps, or compute in float32.",
    "optimizer's step": "Keep the weights in float32 and run the forward pass under torch.autocast. In float16 an "
    "optimizer's small numbers, such as Adam's eps, round to zero.",
}

_tokens: dict[Overflow, int] = {}  # numbered from 1, in the order of the keys


def install() -> None:
    core.answers("overflow")(_overflowed)
    core.answers("overflow_in_number")(_in_number)


def _overflowed(name: str, is_float16: bool, number: float | None) -> int:
    """The token for the result's mark, or 0. `number` is the result, if it has only one element."""
    operator = name.removeprefix("aten::")
    if number is not None and operator in _SCALING:
        return 0  # a loss times its scale, which whoever scales it will lower
    if number is not None and math.isnan(number) and not operator.startswith("div"):
        return 0  # the mean of no samples, which is NaN in any precision
    with records.guard("noting an overflow"):
        stack = Stack()
        phase = "optimizer's step" if stack.passes_through("/torch/optim/") else "forward pass"
        phase = "backward pass" if backward.is_running() else phase
        lines = tuple(Location(each.f_code.co_filename, each.f_lineno) for each in stack.user[:2])
        overflow = Overflow(operator, "float16" if is_float16 else "bfloat16", lines, phase)
        if not _tokens:
            backward.before.listeners.append(_before_backward)
        return _tokens.setdefault(overflow, len(_tokens) + 1)
    return 0


def _in_number(name: str, token: int) -> None:
    """An evaluation has no backward pass, so its loss is known by the operator."""
    if _LOSS.search(name) and not torch.is_grad_enabled():
        with records.guard("reporting an overflow"):
            _warn(list(_tokens)[token - 1])


def _before_backward(losses: Sequence[Any]) -> None:
    for loss in losses:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            token = isinstance(loss, torch.Tensor) and core.native.overflow_mark(loss._cdata)
        if token:
            _warn(list(_tokens)[token - 1])


def _warn(overflow: Overflow) -> None:
    what = f"The conversion to {overflow.dtype}" if overflow.operator == "copy_" else f"`{overflow.operator}`"
    limit = " (its largest is 65,504)" if overflow.dtype == "float16" else ""
    message = (
        f"{what} in the {overflow.phase} makes inf or NaN from finite numbers in {overflow.dtype}{limit}, "
        "and that reaches the loss."
    )
    cause = next(iter(overflow.lines), None)
    places = [(each, "called from here") for each in overflow.lines[1:]]
    places += [(each, "the loss is not finite here") for each in usercode.user_stack()[:1]]
    related = tuple(Location(each.file, each.line, note) for each, note in places if each != cause)
    records.write_finding(Finding("float16-overflow", "warning", message, cause, None, related, _FIXES[overflow.phase]))
