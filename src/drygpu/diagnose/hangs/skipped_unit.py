"""The first FSDP unit that one rank ran and another left out."""

from __future__ import annotations

from collections.abc import Sequence

from drygpu.diagnose import skipped_layer
from drygpu.diagnose.cluster import Cluster, Knot, Standing
from drygpu.diagnose.hangs import collective_on_some_ranks, scene
from drygpu.diagnose.hangs.divergence import SOME_RANKS
from drygpu.diagnose.reporting import Reason
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.observations import UnitRan


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    """FSDP gathers a unit's weights when the unit runs, so a rank that skips one is a collective short."""
    if not (found := _first([cluster.ranks[member] for member in knot.calls[0].part.channel.members])):
        return None
    rank, unit = found
    skip = skipped_layer.explain(Flow(cluster.sources), unit.path, used_elsewhere=True)
    message = f"Rank {rank} skipped `{unit.name}`, whose weights FSDP gathers from every rank when it runs."
    message = " ".join(filter(None, (message, skip.why, scene.describe(cluster, knot))))
    fix = "Run the layer on every rank, on an empty batch if need be, or let all ranks skip the same layers."
    # The unit may be called from outside its model, where only the general search finds the branch.
    diverged = None if skip.cause else collective_on_some_ranks.explain(cluster, knot)
    return Reason(SOME_RANKS, message, diverged.cause if diverged else skip.cause, fix, tuple(skip.related))


def _first(ranks: Sequence[Standing]) -> tuple[int, UnitRan] | None:
    """The rank that skipped a unit, and that unit."""
    passes = {rank.rank: {unit.number: unit for unit in rank.noted(UnitRan).values()} for rank in ranks}
    for one, other in (pair for each in ranks[1:] for pair in ((ranks[0], each), (each, ranks[0]))):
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
            # The skipped unit is the one that comes first in the model after the last unit that both ranks ran.
            order = [(each.position <= before.position, each.position) for each in (unit, instead)]
            return unit if unit.position and order[0] < order[1] else None
    return None
