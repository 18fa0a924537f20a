"""The functions of CUDA's libdevice that kernels call through Triton, by their symbols."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _round_away_from_zero(x: Any) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


def _bits(x: Any) -> Any:
    return x.view(f"uint{8 * x.itemsize}")


_NUMPY_NAMES = """abs fabs ceil floor trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh
    tanh hypot fmod copysign signbit isnan isinf ldexp"""

# Floats are given as float64, so the result is rounded once.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    **{name: _from_torch(getattr(torch.special, name)) for name in "erf erfc erfcx erfinv".split()},
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(torch.special.ndtr),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "cyl_bessel_i0": _from_torch(torch.special.i0),
    "cyl_bessel_i1": _from_torch(torch.special.i1),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("round", "llround"), _round_away_from_zero),
    **dict.fromkeys(("nearbyint", "llrint", "float2int", "double2int", "float2ll", "double2ll"), np.rint),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("div", "divide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "llabs": np.abs,
    "fma": lambda x, y, z: x * y + z,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "exp10": lambda x: 10**x,
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "popc": lambda x: np.vectorize(int.bit_count)(_bits(x).astype(object)),
    "clz": lambda x: 8 * x.itemsize - np.vectorize(int.bit_length)(_bits(x).astype(object)),
}


def compute(symbol: str, operands: list[Any]) -> Any:
    """A symbol is a name with marks for its type and rounding, as in `__nv_fast_expf` and `__nv_fdiv_rn`."""
    name = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    without_type = re.sub(r"(f|d|ll)$", "", name)
    for candidate in (name, without_type, re.sub(r"^[fd]", "", without_type)):
        if candidate in _FUNCTIONS:
            return _FUNCTIONS[candidate](*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands))
    raise NotImplementedError(f"libdevice's {symbol}")
