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
        built, module, replaced, attribute = record.event
        if replaced:
            message = f"`{attribute}` of {module} is replaced after the optimizer was built. "
            message += "The new one gets gradients and is never updated."
        else:
            message = f"This optimizer holds the parameters of an earlier {module}. "
            message += "The one being trained is never updated."
        related = located(built, "the optimizer is built here")
        yield warning("stale-optimizer", message, located(replaced or built), _FIX, [record.rank], related)
