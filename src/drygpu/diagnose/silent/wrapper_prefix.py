"""With `strict=False`, a checkpoint whose keys differ by a wrapper's prefix loads nothing and says nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from drygpu.diagnose.errors.wrapper_prefix import prefix_of, prefixed
from drygpu.diagnose.silent.warning import each, warning
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol.records import Record


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "lenient-load"):
        key = prefixed(record["unexpected"], record["missing"]) or prefixed(record["missing"], record["unexpected"])
        # A program that keeps the result of the call looks at the keys itself, and may try again.
        if key and isinstance(Sources(record["sources"]).at(record["site"]), ast.Expr):
            message = (
                f"The keys of the checkpoint and of {record['module']} differ by a wrapper's "
                f"`{prefix_of(key)}` prefix, so `strict=False` skips those weights."
            )
            yield warning(
                record,
                "wrapper-prefix",
                message,
                record["site"],
                "Save and load the model inside the wrapper, or strip the prefix.",
            )
