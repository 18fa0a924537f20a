"""The checks that read all the records of a run. Those that compare the ranks are in `ranks.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from drygpu.diagnose.silent import data_parallel, parameter_lost, stale_optimizer, wrapper_attribute, wrapper_prefix
from drygpu.findings import Finding
from drygpu.protocol.records import Record

CHECKS: list[Callable[[Sequence[Record[Any]]], Iterable[Finding]]] = [
    parameter_lost.check,
    stale_optimizer.check,
    data_parallel.check,
    wrapper_attribute.check,
    wrapper_prefix.check,
]
