"""A parameter that stopped being one when it was moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from drygpu.diagnose.causes import parameter_lost
from drygpu.diagnose.checks.warning import each, warning
from drygpu.findings import Finding
from drygpu.records import Record


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "parameter-lost"):
        message = parameter_lost.describe(record["module"], record["attribute"])
        yield warning(record, "parameter-lost", message, record["site"], parameter_lost.FIX)
