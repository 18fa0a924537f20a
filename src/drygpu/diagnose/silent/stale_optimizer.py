"""An optimizer that steps parameters which the model no longer has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.reporting import located, warning
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_FIX = "Build the optimizer after the model has its final parameters."


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.StaleOptimizer, records):
        built = record.event.built
        if record.event.replaced:
            message = (
                f"`{record.event.attribute}` of {record.event.module} is replaced after the optimizer was built. "
                "The new one gets gradients and is never updated."
            )
            yield warning(
                record,
                "stale-optimizer",
                message,
                record.event.replaced,
                _FIX,
                located(built, "the optimizer is built here"),
            )
        else:
            message = (
                f"This optimizer holds the parameters of an earlier {record.event.module}. "
                "The one being trained is never updated."
            )
            yield warning(record, "stale-optimizer", message, built, _FIX)
