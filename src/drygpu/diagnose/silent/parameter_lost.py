"""A parameter that stopped being one when it was moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from drygpu.diagnose.errors import parameter_lost
from drygpu.diagnose.silent.warning import each, warning
from drygpu.findings import Finding
from drygpu.protocol.records import Record


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "parameter-lost"):
        message = parameter_lost.describe(record["module"], record["attribute"])
        yield warning(record, "parameter-lost", message, record["site"], parameter_lost.FIX)
