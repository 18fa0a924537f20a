"""Integer division. The CPU refuses a zero divisor; CUDA raises nothing and returns an undefined value."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from drygpu import usercode
from drygpu.findings import Finding
from drygpu.machine.kernels.registry import aten, substitute
from drygpu.machine.rules.dtypes import INTEGERS
from drygpu.protocol import records

_OPERATORS = """div.Tensor_mode div_.Tensor_mode div.out_mode floor_divide floor_divide_.Tensor floor_divide.out
    fmod.Tensor fmod_.Tensor fmod.Tensor_out remainder.Tensor remainder_.Tensor remainder.Tensor_out
    remainder.Scalar_Tensor""".split()


def _divide(base: str, dividend: Tensor | int, divisor: Tensor | float, **options: Any) -> Tensor:
    whole = options.get("rounding_mode", "floor") is not None and torch.result_type(dividend, divisor) in INTEGERS
    if whole and (not divisor.all() if isinstance(divisor, Tensor) else not divisor):
        records.write_finding(
            Finding(
                "integer-division-by-zero",
                "warning",
                "An integer tensor on a GPU is divided by zero. CUDA raises nothing, and the value is undefined.",
                cause=usercode.user_line(),
                fix="Keep zeros out of the divisor, as with divisor.clamp(min=1), or divide floating-point tensors.",
            )
        )
        divisor = divisor + (divisor == 0)
    return getattr(aten, base)(dividend, divisor, **options)


for _name in _OPERATORS:
    substitute(_name, dtypes=INTEGERS)(functools.partial(_divide, _name.partition(".")[0]))
