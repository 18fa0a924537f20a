"""What the rules share in writing a finding: its lines, the names of ranks, and warnings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from drygpu.findings import Finding, Location
from drygpu.protocol.site import CallStack, Site
from drygpu.wording import numbered


def located(site: Site | None, note: str | None = None) -> Location | None:
    return site.location(note) if site else None


def line_of(site: CallStack, note: str | None = None) -> Location | None:
    return Location(site.frames[-1].file, site.frames[-1].line, note) if site.frames else None


def others(shown: Iterable[Location | None], *places: Location | None) -> tuple[Location, ...]:
    """The places whose lines are not `shown` already, each line once."""
    seen = {(place.file, place.line) for place in shown if place}
    kept = []
    for place in places:
        if place and (place.file, place.line) not in seen:
            seen.add((place.file, place.line))
            kept.append(place)
    return tuple(kept)


def named(ranks: Iterable[int], one: str = "", several: str = "") -> str:
    """ "rank 0 waits", or "ranks 1-3 wait"."""
    ranks = set(ranks)
    return f"{numbered('rank', ranks)} {one if len(ranks) == 1 else several}".strip()


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


@dataclass
class Reason:
    """What a rule has found out about a hang or a wrong GPU."""

    kind: str
    message: str
    cause: Location | None
    fix: str
    related: tuple[Location | None, ...] = ()


def warning(
    kind: str, message: str, cause: Location | None, fix: str, ranks: Iterable[int | None], *related: Location | None
) -> Finding:
    """A process outside a job has the rank None. Related lines that add nothing are dropped."""
    known = tuple(rank for rank in ranks if rank is not None)
    return Finding(kind, "warning", message, cause, None, others([cause], *related), fix, known)
