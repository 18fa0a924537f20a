"""Keeps an interpreted kernel inside its tensors. An access outside them would hit the process's own heap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from triton.runtime import interpreter  # type: ignore

from drygpu.machine import patch
from drygpu.protocol import records

Span = tuple[int, int]  # a storage's first address, and the one after its last

_BLOCK = 512  # PyTorch rounds each GPU allocation up to this many bytes, so a write up to there harms nothing

_kernel = ""
_spans: Sequence[Span] | None = None  # of the running launch; None once it may reach any address


class WriteOutside(RuntimeError):
    """A bug in the kernel, and no shortcoming of the interpreter."""


def confine(kernel: str, spans: Sequence[Span] | None) -> None:
    global _kernel, _spans
    _kernel, _spans = kernel, spans


def _within(addresses: Any, spans: Sequence[Span]) -> Any:
    return np.any([(addresses >= start) & (addresses < end) for start, end in spans], axis=0)


def _confined(pointers: Any, mask: Any, is_write: bool) -> Any:
    """The mask, with addresses outside the launch's tensors switched off. A descriptor's mask is a bare array."""
    addresses, active = np.broadcast_arrays(pointers.data, np.asarray(mask.data, bool))
    used = addresses[active]
    if _spans is None or not used.size:
        return mask
    low, high = int(used.min()), int(used.max())
    if any(start <= low and high < end for start, end in _spans) or _within(used, _spans).all():
        return mask
    if is_write and not _within(used, [(start, end + (start - end) % _BLOCK) for start, end in _spans]).all():
        raise WriteOutside(
            f"The Triton kernel {_kernel} writes outside the tensors that it was given. On a GPU that overwrites "
            "another tensor, or is an illegal memory access. Check its masks, its strides and its grid."
        )
    effect = "writes were dropped" if is_write else "reads gave 0, where a GPU gives whatever lies there"
    records.write_note(f"The Triton kernel {_kernel} reached past the end of a tensor. Those {effect}.")
    inside = active & _within(addresses, _spans)
    return inside if isinstance(mask, np.ndarray) else interpreter.TensorHandle(inside, mask.dtype)


def _guard(pointers_at: int, mask_at: int, is_write: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def guarded(access: Callable[..., Any]) -> Callable[..., Any]:
        def confined_access(builder: Any, *given: Any, **options: Any) -> Any:
            mask = _confined(given[pointers_at], given[mask_at], is_write)
            return access(builder, *given[:mask_at], mask, *given[mask_at + 1 :], **options)

        return confined_access

    return guarded


def install() -> None:
    builder = interpreter.InterpreterBuilder
    patch.wrap(builder, "create_masked_load", _guard(0, 1, is_write=False))
    patch.wrap(builder, "create_masked_store", _guard(0, 2, is_write=True))
    patch.wrap(builder, "create_atomic_rmw", _guard(1, 3, is_write=True))
    # A pointer that is made from a number, as from a table of addresses, may lead to any tensor.
    patch.observe(builder, "create_int_to_ptr", before=lambda *given: confine(_kernel, None))
