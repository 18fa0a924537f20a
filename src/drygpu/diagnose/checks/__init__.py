"""Bugs that raise nothing. Each check reads all the records of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from drygpu.findings import Finding
from drygpu.records import Record

CHECKS: list[Callable[[Sequence[Record]], Iterable[Finding]]] = []
