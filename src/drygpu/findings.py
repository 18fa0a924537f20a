"""The one record that every part reports in, and the catalogue of its kinds."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

FORMAT_VERSION = 1
_CATALOGUE = Path(__file__).with_name("kinds")

Severity = Literal["error", "unsupported", "warning"]  # the gravest first
Outcome = Literal["hung", "failed", "timed-out", "unsupported", "unchecked", "passed"]  # the gravest first
NOT_CHECKED = "not-checked"


@dataclass(frozen=True)
class Location:
    """A line of the user's code. `note` says what happens there."""

    file: str
    line: int
    note: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Location:
        return cls(data["file"], data["line"], data.get("note"))


@dataclass(frozen=True)
class Finding:
    """One problem. `cause` is None when it is not known; `detail` is a table or a tree, shown line by line."""

    kind: str
    severity: Severity
    message: str
    cause: Location | None = None
    crash: Location | None = None
    related: tuple[Location, ...] = ()
    fix: str | None = None
    ranks: tuple[int, ...] = ()
    detail: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "severity": self.severity,
            "ranks": list(self.ranks),
            "message": self.message,
            "cause": self.cause.to_json() if self.cause else None,
            "crash": self.crash.to_json() if self.crash else None,
            "related": [location.to_json() for location in self.related],
            "fix": self.fix,
            "detail": self.detail,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        return cls(
            kind=data["kind"],
            severity=data["severity"],
            message=data["message"],
            cause=Location.from_json(data["cause"]) if data.get("cause") else None,
            crash=Location.from_json(data["crash"]) if data.get("crash") else None,
            related=tuple(Location.from_json(location) for location in data.get("related", ())),
            fix=data.get("fix"),
            ranks=tuple(data.get("ranks", ())),
            detail=data.get("detail"),
        )


@dataclass(frozen=True)
class Exercised:
    """How much of the virtual machine a run used."""

    gpus: tuple[int, ...] = ()
    ranks: int = 0
    collectives: int = 0


@dataclass(frozen=True)
class NotRun:
    """A function of the user's that moves tensors or communicates, and what the checker alone suspects in it."""

    file: str
    line: int
    function: str
    unconfirmed: tuple[Finding, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "unconfirmed": [finding.to_json() for finding in self.unconfirmed]}


@dataclass(frozen=True)
class Report:
    """The result of a run or a check, the most important finding first. `notes` say what ran another way.

    `hidden` counts the findings that `ignore`, `select` or a comment took out. The outcome allows for them.
    """

    outcome: Outcome
    findings: tuple[Finding, ...] = ()
    exercised: Exercised = field(default_factory=Exercised)
    notes: tuple[str, ...] = ()
    hidden: int = 0
    not_run: tuple[NotRun, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "outcome": self.outcome,
            "exercised": {**asdict(self.exercised), "gpus": list(self.exercised.gpus)},
            "findings": [finding.to_json() for finding in self.findings],
            "notes": list(self.notes),
            "hidden": self.hidden,
            "not_run": [function.to_json() for function in self.not_run],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Report:
        used = Exercised(**{**data["exercised"], "gpus": tuple(data["exercised"]["gpus"])})
        findings = tuple(map(Finding.from_json, data["findings"]))
        return cls(data["outcome"], findings, used, tuple(data["notes"]), data["hidden"])


def gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: get_args(Severity).index(finding.severity)))


def not_checked(message: str, fix: str | None, detail: str | None = None) -> Finding:
    """A gap in what drygpu saw. It is no bug in the program, but the run cannot pass."""
    return Finding(NOT_CHECKED, "unsupported", message, fix=fix, detail=detail)


def own_fault(what: str) -> Finding:
    """Call while handling an error of drygpu's own. `what` says what it was doing, as in "observing a loader"."""
    message = f"drygpu failed while {what}, so findings may be missing."
    return not_checked(message, "Please report this as a bug in drygpu.", traceback.format_exc(limit=-3).strip())


def kinds() -> list[str]:
    """The name of every kind of finding. Each is one Markdown page in `kinds/`."""
    return sorted(page.stem for page in _CATALOGUE.glob("*.md"))


def explanation(kind: str) -> str:
    """What a kind is, a failing example and the fix, as Markdown. Raises KeyError for an unknown kind."""
    if kind not in kinds():
        raise KeyError(kind)
    return (_CATALOGUE / f"{kind}.md").read_text(encoding="utf-8")
