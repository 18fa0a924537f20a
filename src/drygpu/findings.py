"""The one record that every part reports in, and the catalogue of its kinds."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

_CATALOGUE = Path(__file__).with_name("kinds")

Severity = Literal["error", "unsupported", "warning"]  # the gravest first
Outcome = Literal["hung", "failed", "timed-out", "unsupported", "unchecked", "passed"]  # the gravest first
NOT_CHECKED = "not-checked"
Role = Literal["activations", "weights", "gradients", "optimizer", "communication"]  # numbered as in csrc/core.h
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Location:
    """A line of the user's code. `note` says what happens there."""

    file: str
    line: int
    note: str | None = None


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

    @property
    def identity(self) -> tuple[str, Location | str]:
        """Findings that share this are one problem, seen several times."""
        return self.kind, self.cause or self.message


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


@dataclass(frozen=True)
class Holding:
    """The bytes that one line of the user's allocated. Backward passes have no line."""

    file: str | None
    line: int | None
    bytes: int


@dataclass(frozen=True)
class GpuMemory:
    """One process's peaks on one GPU, in bytes. `roles` and `lines` split up what was allocated at the peak.

    `timeline` has the highest allocated and reserved bytes in each of up to 512 equal stretches of its allocations.
    """

    rank: int | None
    gpu: int
    capacity: int
    allowance: int  # for the CUDA context and NCCL's buffers
    allocated: int
    reserved: int
    roles: Mapping[Role, int]
    lines: tuple[Holding, ...]
    timeline: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class ShapesOnly:
    """What a run under --shapes-only left out. `live_ranks` is empty if every rank ran."""

    live_ranks: tuple[int, ...] = ()
    world_size: int = 0
    reads: tuple[Location, ...] = ()  # of made-up values
    branches: tuple[Location, ...] = ()


@dataclass(frozen=True)
class Fit:
    """The answer of `drygpu fit`. `largest` is None if no value fits."""

    name: str
    largest: int | None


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
    memory: tuple[GpuMemory, ...] = ()
    shapes_only: ShapesOnly | None = None
    fit: Fit | None = None


def gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: get_args(Severity).index(finding.severity)))


def not_checked(message: str, fix: str | None, detail: str | None = None) -> Finding:
    """Something that drygpu could not check. It is no bug in the program, but the run cannot pass."""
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
