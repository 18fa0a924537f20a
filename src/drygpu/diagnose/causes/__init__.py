"""One file for each kind of cause. The first function that recognises a failure explains it."""

from __future__ import annotations

from collections.abc import Callable

from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding

CAUSES: list[Callable[[Failure], Finding | None]] = [
    # Causes that only a process group has come first, since they refine the general ones.
]
