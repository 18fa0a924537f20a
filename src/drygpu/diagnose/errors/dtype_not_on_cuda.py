"""CUDA has no kernel for a dtype or an operator that the CPU serves."""

from __future__ import annotations

import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.findings import Finding

_DTYPE = re.compile(r"\"([^\"]+)\" not implemented for '(\w+)'")
_CUDNN = re.compile(r"getCudnnDataType\w*\(\) not supported for (\w+)")
_OPERATOR = re.compile(r"Could not run '([\w:.]+)' with arguments from the '\w*CUDA' backend")


def explain(failure: Failure) -> Finding | None:
    if match := _OPERATOR.search(failure.headline):
        fix = "Call `.cpu()` on its operands and move the result back."
        return failure.finding("dtype-not-on-cuda", f"`{match[1]}` has no CUDA kernel.", failure.crash, fix)
    if match := _CUDNN.search(failure.headline):
        message = f"On a GPU, convolutions do not take {match[1]} tensors."
        return failure.finding("dtype-not-on-cuda", message, failure.crash, "Cast the operands with `.float()`.")
    if not (match := _DTYPE.search(failure.headline)) or not (failure.operator or "cuda" in match[1].lower()):
        return None
    related = [located(tensor.origin, f"this operand is {tensor.dtype}") for tensor in failure.operands[:2]]
    message = f"On a GPU, `{match[1]}` does not take {match[2]} tensors."
    fix = "Cast the operands to a dtype that it takes (`.float()` for most operators), or do this step on the CPU."
    if "nll_loss" in match[1] and match[2] != "Half":
        fix = "Pass class indices as int64 (`.long()`) and scores as floating point."
    return failure.finding("dtype-not-on-cuda", message, failure.crash, fix, related)
