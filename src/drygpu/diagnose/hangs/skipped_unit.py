"""The first FSDP unit that one rank ran and another left out."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from drygpu.diagnose.cluster import Standing
from drygpu.protocol.observations import UnitRan


def first(ranks: Sequence[Standing]) -> tuple[int, UnitRan] | None:
    """The rank that skipped a unit, and that unit."""
    passes = {rank.rank: {unit.number: unit for unit in rank.noted(UnitRan).values()} for rank in ranks}
    for one, other in itertools.chain(*(((ranks[0], each), (each, ranks[0])) for each in ranks[1:])):
        if unit := _left_out(passes[one.rank], passes[other.rank], other):
            return other.rank, unit
    return None


def _left_out(mine: dict[int, UnitRan], theirs: dict[int, UnitRan], other: Standing) -> UnitRan | None:
    for number in sorted(mine):
        unit, before = mine[number], theirs.get(number - 1)
        if before is None or before.name != (mine[number - 1].name if number - 1 in mine else None):
            continue
        if (instead := theirs.get(number)) is None:  # the other rank has gone on to the backward pass, or is elsewhere
            in_backward = other.call is not None and other.call.site.via.endswith("backward")
            return unit if in_backward and unit.position > before.position else None
        if instead.name != unit.name:
            # Of two units, the one that comes sooner after the last shared one was skipped.
            order = [(each.position <= before.position, each.position) for each in (unit, instead)]
            return unit if unit.position and order[0] < order[1] else None
    return None
