"""If one rule raises, the others still run, and the report says that the run was not fully checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from drygpu.findings import Finding, own_fault

_found: ContextVar[list[Finding]] = ContextVar("faults")


@contextlib.contextmanager
def collected() -> Iterator[list[Finding]]:
    """A list for findings, to which each `guard` inside adds its fault."""
    token = _found.set([])
    try:
        yield _found.get()
    finally:
        _found.reset(token)


@contextlib.contextmanager
def guard(what: str) -> Iterator[None]:
    """Turns an error into a finding of the enclosing `collected`. If there is none, the error is raised."""
    try:
        yield
    except Exception:
        if (found := _found.get(None)) is None:
            raise
        found.append(own_fault(what))
