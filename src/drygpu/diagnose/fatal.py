"""Which errors really ended something, and what each was before it was wrapped, forwarded or turned into text."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.source import syntax
from drygpu.protocol.records import Record


def chains(records: Sequence[Record]) -> Iterator[list[Failure]]:
    """For each fatal error, the errors that may explain it, the most original first."""
    failures = [record for record in records if record["type"] == "failure" and _is_whole(record)]
    for record in failures:
        if record["fatal"] or _handler_gave_up(record, records):
            yield _chain(record, failures, records, None)


def _is_whole(record: Record) -> bool:
    errors = record.get("errors")
    return "fatal" in record and isinstance(errors, list) and bool(errors) and isinstance(errors[0], dict)


def _chain(record: Record, failures: list[Record], run: Sequence[Record], outer: Failure | None) -> list[Failure]:
    errors = [Failure(record, run, index, outer) for index in range(len(record["errors"]))]
    others = [other for other in failures if not other["fatal"] and other["time"] < record["time"]]
    for carrier in errors:
        # The last match wins: an earlier one with the same text was caught and survived.
        if quoted := [other for other in others if _quotes(carrier.message, other)]:
            own = [other for other in quoted if other["pid"] == record["pid"] or other["rank"] == record["rank"]]
            return _chain((own or quoted)[-1], others, run, errors[0])
    return errors[::-1]


def _quotes(text: str, record: Record) -> bool:
    """DataParallel, loader workers and process pools forward an error as the text of its traceback."""
    error = record["errors"][0]
    headline = error["message"].strip().partition("\n")[0]
    lines = [f'File "{frame["file"]}", line {frame["line"]},' for frame in error["frames"][-1:]]
    return bool(lines) and all(part in text for part in (error["type"], headline, *lines))


def _handler_gave_up(record: Record, run: Sequence[Record]) -> bool:
    """Whether the handler that printed this error went on to end the process with a bad status."""
    later = [other for other in run if other["pid"] == record["pid"] and other["time"] > record["time"]]
    if any(other["type"] == "failure" for other in later) or not record.get("handler"):
        return False
    statement = Failure(record).sources.at(record["handler"])
    handlers = (
        [above for above in syntax.ancestors(statement) if isinstance(above, ast.ExceptHandler)] if statement else []
    )
    if not handlers:
        return False
    last = handlers[0].body[-1]
    if isinstance(last, ast.Raise) and isinstance(last.exc, ast.Call) and syntax.called(last.exc) == "SystemExit":
        return any(not isinstance(status, ast.Constant) or status.value for status in last.exc.args)
    statuses = [other["status"] for other in later if other["type"] == "exit"]
    return isinstance(last, ast.Return | ast.Assign) and syntax.literal(last.value) in statuses
