"""A DataParallel replica has no parameters of its own, so asking it for the first one fails."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_WHY = "Inside a DataParallel replica, `parameters()` is empty."
_FIX = "Take the device or dtype from an input, or name the weight directly, as in `self.linear.weight`."


def explain(failure: Failure) -> Finding | None:
    if not family.replica_device(failure):
        return None
    running = [frame.location() for frame in failure.user_frames]
    listed = [each for each in failure.records_of(seen.ReplicaListing) if located(each.event.site) in running]
    if failure.type == "StopIteration" or "raised StopIteration" in failure.headline:
        return failure.finding("replica-parameters", _WHY, failure.crash, _FIX)
    if listed and (failure.type == "IndexError" or "non-empty" in failure.headline):
        return failure.finding("replica-parameters", _WHY, located(listed[-1].event.site), _FIX)
    return None


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.ReplicaListing, records):
        statement = Sources(record.event.sources).statement(record.event.site)
        if statement is not None and not _expects_nothing(statement):
            fix = "Name the weights directly, as in `self.linear.weight`, or compute this outside forward."
            yield warning("replica-parameters", _WHY, located(record.event.site), fix, [record.rank])


def _expects_nothing(statement: ast.AST) -> bool:
    """Whether the code has a way out for an empty list, or only takes a first item and so fails loudly."""
    guarded = any(isinstance(above, ast.Try) for above in syntax.ancestors(statement))
    leaves = isinstance(statement, ast.For) and isinstance(statement.body[-1], ast.Return | ast.Break)
    return guarded or leaves or any(syntax.called(node) in ("next", "chain") for node in ast.walk(statement))
