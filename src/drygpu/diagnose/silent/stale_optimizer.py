"""An optimizer that steps parameters which the model no longer has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from drygpu.diagnose.failure import located
from drygpu.diagnose.silent.warning import each, warning
from drygpu.findings import Finding
from drygpu.protocol.records import Record

_FIX = "Build the optimizer after the model has its final parameters."


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "stale-optimizer"):
        built = next(iter(record["built"]), None)
        if record["replaced"]:
            message = (
                f"`{record['attribute']}` of {record['module']} is replaced after the optimizer was built. "
                "The new one gets gradients and is never updated."
            )
            yield warning(
                record,
                "stale-optimizer",
                message,
                record["replaced"],
                _FIX,
                located(built, "the optimizer is built here"),
            )
        else:
            message = (
                f"This optimizer holds the parameters of an earlier {record['module']}. "
                "The one being trained is never updated."
            )
            yield warning(record, "stale-optimizer", message, built, _FIX)
