"""The one gate through which Python reads a tensor's bytes. Under --shapes-only they may be made up, or absent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from drygpu.machine import core
from drygpu.protocol.shapes import Values

shapes_only = False


def of(*tensors: torch.Tensor) -> Values:
    """The least real among them."""
    if not shapes_only:
        return Values.REAL
    with torch._C.DisableTorchFunction():
        return Values(max((core.native.values(tensor._cdata) for tensor in tensors), default=0))


def real(tensor: torch.Tensor) -> torch.Tensor | None:
    """A host tensor over the same memory, or None if the values may be made up. No finding may rest on those.

    That holds for every floating tensor under --shapes-only: the mark is lost in numpy and between processes.
    """
    doubtful = shapes_only and (tensor.is_floating_point() or tensor.is_complex() or of(tensor))
    return None if doubtful else core.host_view(tensor)


def make_up(*tensors: torch.Tensor, keep: bool = False) -> None:
    """These were to get values that nobody computed. They get stand-ins, or with `keep` only the mark."""
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            core.native.make_up(tensor._cdata, keep)


@contextlib.contextmanager
def computed() -> Iterator[None]:
    """For drygpu's own arithmetic: the CPU's operators compute, however large their tensors are."""
    outer = shapes_only and core.native.set_computing(True)
    try:
        yield
    finally:
        if shapes_only:
            core.native.set_computing(outer)
