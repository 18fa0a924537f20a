"""What the core needs to know of an operator. It mirrors csrc/rule.h."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable

import torch

from drygpu.machine import core

EVERY_DTYPE = (1 << 64) - 1


class Rule(ctypes.Structure):
    _fields_ = (
        ("cpu_scalars", ctypes.c_char_p),  # arguments of which one may be a 0-dim CPU tensor
        ("cpu_arguments", ctypes.c_char_p),  # arguments that may always be on the CPU
        ("judged_dtypes", ctypes.c_uint64),  # with these, Python judges the call even on one GPU
        ("widened_dtypes", ctypes.c_uint64),  # these are computed in float32
        ("substituted_dtypes", ctypes.c_uint64),  # these are computed by a function in `kernels`
        ("cpu_results", ctypes.c_uint32),  # bits of the results that CUDA, too, returns on the CPU
        ("wide_results", ctypes.c_uint32),  # bits of the results that stay float32 when widened
        ("missing", ctypes.c_bool),  # only a GPU can run it, and drygpu says so
        ("direct", ctypes.c_bool),  # the CPU's kernel reads no data itself, and gets the GPU tensors as they are
        ("foreach", ctypes.c_bool),  # lists that mix devices are allowed, and are run position by position
        ("same_dtype", ctypes.c_bool),  # Python judges a mix of dtypes
        ("nondeterministic", ctypes.c_bool),  # Python judges the call in deterministic mode
        ("resizes", ctypes.c_bool),  # it accepts a tensor whose storage is too small
        ("blas", ctypes.c_bool),  # it allocates cuBLAS's workspace
        ("synchronizes", ctypes.c_bool),  # the host waits for the stream
        ("temporaries", ctypes.c_bool),  # CUDA's kernel may take memory besides its results
    )


def names(arguments: str) -> bytes:
    return f",{','.join(arguments.split())},".encode()


@functools.cache
def _bit(dtype: torch.dtype) -> int:
    probe = torch.empty(0, dtype=torch.uint8, device="cpu").view(dtype)
    return 1 << core.native.dtype_bit(probe._cdata)


def mask(dtypes: Iterable[torch.dtype]) -> int:
    return sum(map(_bit, set(dtypes)))
