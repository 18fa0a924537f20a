"""Operators that only CUDA has, or has for more arguments, computed on the host."""

from __future__ import annotations

from drygpu.machine import core
from drygpu.machine.kernels import attention, cells, division, normalization, packed_attention, recurrent, tensor_math  # noqa: F401
from drygpu.machine.kernels.registry import SUBSTITUTES, reporting_faults
from drygpu.machine.rules import rule, schema


def dtype_mask(name: str) -> int:
    """The dtypes for which an operator is substituted."""
    if name not in SUBSTITUTES:
        return 0
    dtypes = SUBSTITUTES[name].dtypes
    return rule.EVERY_DTYPE if dtypes is None else rule.mask(dtypes)


def install() -> None:
    library = core.library("aten")
    for name, (function, _) in SUBSTITUTES.items():
        if name in schema.table():
            library.impl(name, core.callback(reporting_faults(name, function)), core.PYTHON_KEY)
    recurrent.install(library)
    attention.install(library)
