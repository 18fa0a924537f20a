"""The checks that read all the records of a run. Those that compare the ranks are listed in `ranks.py`.

A kind that can also end in an error keeps its check beside its cause, in `errors/`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from drygpu.diagnose.errors import (
    parameter_lost,
    replica_parameters,
    replica_state_lost,
    wrapper_attribute,
    wrapper_prefix,
    wrong_split,
)
from drygpu.diagnose.silent import stale_optimizer
from drygpu.findings import Finding
from drygpu.protocol.records import Record

CHECKS: list[Callable[[Sequence[Record[Any]]], Iterable[Finding]]] = [
    parameter_lost.check,
    stale_optimizer.check,
    replica_parameters.check,
    wrong_split.check,
    replica_state_lost.check,
    wrapper_attribute.check,
    wrapper_prefix.check,
]
