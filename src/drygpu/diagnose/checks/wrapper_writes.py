"""An attribute that was meant for the model and landed on its wrapper."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from drygpu.diagnose.checks.warning import each, warning
from drygpu.findings import Finding
from drygpu.records import Record


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "wrapper-write"):
        name = record["attribute"]
        message = (
            f"`{name}` is set on the {record['wrapper']} wrapper. The {record['module']} inside keeps using its own."
        )
        yield warning(record, "wrapper-attribute", message, record["site"], f"Set `model.module.{name}` instead.")
