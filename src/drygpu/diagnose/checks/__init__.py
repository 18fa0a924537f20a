"""Bugs that raise nothing. Each check reads all the records of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from drygpu.diagnose.checks import lenient_loads, lost_parameters, replicas, stale_optimizers, wrapper_writes
from drygpu.findings import Finding
from drygpu.records import Record

CHECKS: list[Callable[[Sequence[Record]], Iterable[Finding]]] = [
    lost_parameters.check,
    stale_optimizers.check,
    replicas.check,
    wrapper_writes.check,
    lenient_loads.check,
]
