"""Which errors really ended something, and what each was before it was wrapped, forwarded or turned into text."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.source import syntax
from drygpu.protocol.events import Ended, Failed
from drygpu.protocol.records import Record, of
from drygpu.protocol.snapshot import Error


def chain(record: Record[Failed], run: Sequence[Record[Any]]) -> list[Failure]:
    """If this error was fatal, the errors that may explain it, beginning with the one that was raised first."""
    if record.event.snapshot is None or not (record.event.ends or _handler_gave_up(record, run)):
        return []
    return _chain(record, [each for each in of(Failed, run) if each.event.snapshot and not each.event.ends], run, None)


def _chain(
    record: Record[Failed], texts: list[Record[Failed]], run: Sequence[Record[Any]], outer: Failure | None
) -> list[Failure]:
    errors = [Failure(record, run, index, outer) for index in range(len(_errors(record)))]
    earlier = [other for other in texts if other.time < record.time]
    for carrier in errors:
        # The last match wins: an earlier one with the same text was caught and survived.
        if quoted := [other for other in earlier if _quotes(carrier.message, other)]:
            own = [other for other in quoted if other.pid == record.pid or other.rank == record.rank]
            return _chain((own or quoted)[-1], earlier, run, errors[0])
    return errors[::-1]


def _errors(record: Record[Failed]) -> list[Error]:
    return record.event.snapshot.errors if record.event.snapshot else []


def _quotes(text: str, record: Record[Failed]) -> bool:
    """DataParallel, loader workers and process pools forward an error as the text of its traceback."""
    error = _errors(record)[0]
    headline = error.message.strip().partition("\n")[0]
    lines = [f'File "{frame.site.file}", line {frame.line},' for frame in error.frames[-1:]]
    return bool(lines) and all(part in text for part in (error.type, headline, *lines))


def _handler_gave_up(record: Record[Failed], run: Sequence[Record[Any]]) -> bool:
    """Whether the handler that printed this error went on to end the process with a bad status."""
    later = [other for other in run if other.pid == record.pid and other.time > record.time]
    statuses = [end.event.status for end in of(Ended, later) if end.event.status > 0]
    if of(Failed, later) or not record.event.handler or not statuses:
        return False
    statement = Failure(record).sources.statement(record.event.handler)
    around = syntax.ancestors(statement) if statement else ()
    handlers = [above for above in around if isinstance(above, ast.ExceptHandler)]
    if not handlers:
        return False
    last = handlers[0].body[-1]
    if isinstance(last, ast.Raise) and isinstance(last.exc, ast.Call) and syntax.called(last.exc) == "SystemExit":
        return True
    return isinstance(last, ast.Return | ast.Assign) and syntax.literal(last.value) in statuses
