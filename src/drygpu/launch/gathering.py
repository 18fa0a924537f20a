"""From records to findings that are ready to show, for a whole run, one test or one notebook cell."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence

from drygpu.config import Config
from drygpu.findings import Finding, Location, Outcome
from drygpu.protocol.records import Record

_ORDER = {"error": 0, "unsupported": 1, "warning": 2}
_ROUTINE = {"process", "gpu", "note", "broken", "owner"}


class Tail:
    """Reads each record of a folder once, while processes are still writing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}

    def read(self) -> list[Record]:
        found: list[Record] = []
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                offset = self._offsets.get(entry.name, 0)
                if entry.name.endswith(".jsonl") and entry.stat().st_size > offset:
                    with open(entry.path, "rb") as file:
                        file.seek(offset)
                        whole_lines = [line for line in file if line.endswith(b"\n")]
                    self._offsets[entry.name] = offset + sum(map(len, whole_lines))
                    for line in whole_lines:
                        with contextlib.suppress(ValueError):
                            found.append(json.loads(line))
        return sorted(found, key=lambda record: record["time"])


def diagnoses(written: Sequence[Record]) -> list[Finding]:
    if all(record["type"] in _ROUTINE for record in written):
        return []  # spares a clean run the import
    from drygpu.diagnose import diagnose

    return diagnose(list(written))


def apology(error: Exception) -> str:
    return f"A bug in drygpu stopped its diagnosis, so findings may be missing: {error!r}"


def is_error(record: Record) -> bool:
    return record["type"] == "failure" or (record["type"] == "finding" and record["finding"]["severity"] == "error")


def without_expected_errors(written: Sequence[Record]) -> list[Record]:
    """A test that passes names, in an `expected` record, the errors that it provoked on purpose."""
    expected = {tuple(key) for record in written if record["type"] == "expected" for key in record["errors"]}
    return [record for record in written if (record["pid"], record["time"]) not in expected]


def presentable(findings: Iterable[Finding], config: Config) -> tuple[Finding, ...]:
    """Those that the user wants, the gravest first, with paths as short as the working folder allows."""
    kept = gravest_first(config.keep(findings))
    return tuple(
        dataclasses.replace(
            finding,
            cause=finding.cause and _relative(finding.cause),
            crash=finding.crash and _relative(finding.crash),
            related=tuple(map(_relative, finding.related)),
        )
        for finding in kept
    )


def gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: _ORDER[finding.severity]))


def outcome(findings: Iterable[Finding], *, hung: bool, failed: bool) -> Outcome:
    severities = {finding.severity for finding in findings}
    if hung:
        return "hung"
    if "error" in severities:
        return "failed"
    if "unsupported" in severities:
        return "unsupported"
    return "failed" if failed else "passed"


def notes_in(written: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(record["text"] for record in written if record["type"] == "note"))


def breakages_in(written: Iterable[Record]) -> list[str]:
    """Why drygpu could not work in some process. Each reason is given once, however many ranks met it."""
    return list(dict.fromkeys(record["message"] for record in written if record["type"] == "broken"))


def gpus_in(written: Iterable[Record], per_node: int) -> tuple[int, ...]:
    """The GPUs that were used, numbered on from one node to the next."""
    used = {record["node"] * per_node + record["index"] for record in written if record["type"] == "gpu"}
    return tuple(sorted(used))


def _relative(place: Location) -> Location:
    with contextlib.suppress(OSError):  # the working folder was removed
        return dataclasses.replace(place, file=place.file.removeprefix(os.path.join(os.getcwd(), "")))
    return place
