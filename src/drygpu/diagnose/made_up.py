"""What the report says of a run under --shapes-only: which ranks ran, and where made-up values reached the program."""

from __future__ import annotations

import ast
import functools
import tokenize
from collections.abc import Callable, Sequence
from typing import Any

from drygpu.diagnose.source.syntax import covers
from drygpu.findings import Finding, Location, ShapesOnly
from drygpu.protocol import records
from drygpu.protocol.events import Failed
from drygpu.protocol.records import Record
from drygpu.protocol.shapes import MadeUpRead, Mirrored
from drygpu.protocol.site import Site

_MOST_NAMED = 5  # lines, so that a note stays one short sentence; the JSON report has them all


def summary(written: Sequence[Record[Any]], shorten: Callable[[Location], Location]) -> ShapesOnly:
    reads = [each.event for each in records.of(MadeUpRead, written)]
    lines = {read.line for read in reads if read.line}
    branches = {read.line for read in reads if read.line and (read.as_condition or _is_condition(read.line))}
    job = max((each.event for each in records.of(Mirrored, written)), key=lambda job: job.size, default=None)
    places = (tuple(shorten(line.location()) for line in sorted(each)) for each in (lines - branches, branches))
    return ShapesOnly(job.live if job else (), job.size if job else 0, *places)


def joined(parts: Sequence[ShapesOnly]) -> ShapesOnly:
    """One summary for several tests or cells."""
    largest = max(parts, key=lambda part: part.world_size, default=ShapesOnly())
    reads = tuple(dict.fromkeys(place for part in parts for place in part.reads))
    branches = tuple(dict.fromkeys(place for part in parts for place in part.branches))
    return ShapesOnly(largest.live_ranks, largest.world_size, reads, branches)


def notes(seen: ShapesOnly) -> list[str]:
    said = ["Large tensors had no values, so the numbers that come from them were made up."]
    if seen.branches:
        said.append(
            f"The program branched on a made-up value at {_named(seen.branches)}. The other way was not checked."
        )
    if seen.reads:
        said.append(f"The program read a made-up value at {_named(seen.reads)}.")
    return said


def doubts(written: Sequence[Record[Any]]) -> list[Finding]:
    """For a failure that nothing else explains: the program may only have objected to a made-up value."""
    for failure in records.of(Failed, written):
        crash = failure.event.crash
        reads = [each.event.line for each in records.of(MadeUpRead, written) if each.pid == failure.pid]
        if failure.event.ends and crash and reads and _may_object(failure.event.headline, crash, reads):
            message = (
                f"The program failed after it read a made-up value, so it may be healthy. {failure.event.headline}"
            )
            read = [line.location("a made-up value is read here") for line in reads[-1:] if line]
            fix = "Switch this check off for the run, or run a smaller job without --shapes-only."
            ranks = () if failure.rank is None else (failure.rank,)
            return [Finding("unsupported", "unsupported", message, None, crash, tuple(read), fix, ranks)]
    return []


def _may_object(headline: str, crash: Location, reads: Sequence[Site | None]) -> bool:
    """Whether the error is the program's own check, or is about a value on a line that read a made-up one."""
    checks = (node for node in _nodes(crash.file) if isinstance(node, ast.Assert | ast.Raise))
    about_value = headline.startswith(("AssertionError", "ValueError", "ZeroDivisionError", "OverflowError"))
    return any(covers(node, crash.line) for node in checks) or (about_value and Site(crash.file, crash.line) in reads)


def _is_condition(site: Site) -> bool:
    branching = (ast.If, ast.IfExp, ast.While, ast.Assert)
    return any(isinstance(node, branching) and covers(node.test, site.line) for node in _nodes(site.file))


@functools.lru_cache(maxsize=16)
def _nodes(file: str) -> list[ast.AST]:
    try:
        with tokenize.open(file) as source:
            return list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):  # such as a notebook's cell
        return []


def _named(places: Sequence[Location]) -> str:
    more = f" and {len(places) - _MOST_NAMED} more lines" if len(places) > _MOST_NAMED else ""
    return ", ".join(f"{place.file}:{place.line}" for place in places[:_MOST_NAMED]) + more
