"""Bugs that raise nothing. Each check reads all the records of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from drygpu.diagnose.silent import data_parallel, parameter_lost, stale_optimizer, wrapper_attribute, wrapper_prefix
from drygpu.findings import Finding
from drygpu.protocol.records import Record

CHECKS: list[Callable[[Sequence[Record]], Iterable[Finding]]] = [
    parameter_lost.check,
    stale_optimizer.check,
    data_parallel.check,
    wrapper_attribute.check,
    wrapper_prefix.check,
]
