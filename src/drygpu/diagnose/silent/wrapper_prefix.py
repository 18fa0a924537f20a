"""With `strict=False`, a checkpoint whose keys differ by a wrapper's prefix loads nothing and says nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors.wrapper_prefix import prefix_of, prefixed
from drygpu.diagnose.silent.warning import warning
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.LenientLoad, records):
        key = prefixed(record.event.unexpected, record.event.missing) or prefixed(
            record.event.missing, record.event.unexpected
        )
        # A program that keeps the result of the call looks at the keys itself, and may try again.
        if key and isinstance(Sources(record.event.sources).statement(record.event.site), ast.Expr):
            message = (
                f"The keys of the checkpoint and of {record.event.module} differ by a wrapper's "
                f"`{prefix_of(key)}` prefix, so `strict=False` skips those weights."
            )
            yield warning(
                record,
                "wrapper-prefix",
                message,
                record.event.site,
                "Save and load the model inside the wrapper, or strip the prefix.",
            )
