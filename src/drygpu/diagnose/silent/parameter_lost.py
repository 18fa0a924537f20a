"""A parameter that stopped being one when it was moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors import parameter_lost
from drygpu.diagnose.silent.warning import warning
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.ParameterLost, records):
        message = parameter_lost.describe(record.event.module, record.event.attribute)
        yield warning(record, "parameter-lost", message, record.event.site, parameter_lost.FIX)
