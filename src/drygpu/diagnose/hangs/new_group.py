"""new_group names a group by a counter, so every rank must make every call, member or not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from drygpu.diagnose.cluster import Cluster, Knot, Standing
from drygpu.diagnose.hangs import scene
from drygpu.diagnose.hangs.divergence import SOME_RANKS, divergences
from drygpu.diagnose.reporting import Reason, line_of, warning
from drygpu.findings import Finding, Location
from drygpu.protocol.observations import NewGroup
from drygpu.protocol.site import CallStack

_FIX = "Call new_group on every rank, members or not, in the same order and with the same ranks."


@dataclass
class _Mismatch:
    """The first new_group call on which two ranks differ."""

    counter: int
    ranks: tuple[int, int]
    message: str
    cause: Location | None
    call: Location | None


def warnings(cluster: Cluster) -> Iterator[Finding]:
    """A skipped last call is harmless until someone makes another group. Two groups under one name are not."""
    mismatch = _first_mismatch(cluster)
    if mismatch and all(mismatch.counter in cluster.ranks[rank].noted(NewGroup) for rank in mismatch.ranks):
        message = f"{mismatch.message} NCCL's ids for the two groups overwrite each other, so this may hang."
        yield warning(SOME_RANKS, message, mismatch.cause, _FIX, mismatch.ranks, mismatch.call)


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    mismatch = _first_mismatch(cluster)
    calls = (*knot.calls, *(cluster.ranks[rank].call for rank in knot.missing))
    names = [call.part.channel.group for call in calls if call and call.part.channel.purpose == "connect"]
    if mismatch is None or not any(name.isdecimal() and int(name) >= mismatch.counter for name in names):
        return None
    involved = (cluster.ranks[rank].noted(NewGroup) for rank in knot.calls[0].part.channel.members)
    histories = {(frozenset(made), tuple(call.members for call in made.values())) for made in involved}
    if len(histories) == 1:
        return None  # only ranks outside this group differ in their calls
    message = f"{mismatch.message} {scene.describe(cluster, knot)}"
    return Reason(SOME_RANKS, message, mismatch.cause, _FIX, (mismatch.call,))


def _first_mismatch(cluster: Cluster) -> _Mismatch | None:
    ranks = [rank for rank in cluster.ranks.values() if rank.state not in ("starting", "absent")]
    for counter in sorted({counter for rank in ranks for counter in rank.noted(NewGroup)}):
        made = {rank.rank: rank.noted(NewGroup).get(counter) for rank in ranks}
        if any(call and call.splits for call in made.values()):
            continue  # split from the default group, which waits for all and takes any members
        # Whoever makes the smallest group is the likeliest to be making it alone.
        groups = {rank: call.members for rank, call in made.items() if call}
        one = min(groups, key=lambda rank: len(groups[rank]))
        for other in ranks:
            if groups[other.rank] != groups[one] if other.rank in groups else other.state != "running":
                return _mismatch(cluster, counter, cluster.ranks[one], other)
    return None


def _mismatch(cluster: Cluster, counter: int, one: Standing, other: Standing) -> _Mismatch:
    mine, others_call = one.noted(NewGroup)[counter], other.noted(NewGroup).get(counter)
    members, site = mine.members, mine.site
    theirs, their_site = (others_call.members, others_call.site) if others_call else (None, other.position)
    message = f"Rank {one.rank} calls new_group({list(members)}) "
    message += (
        f"where rank {other.rank} calls new_group({list(theirs)})" if theirs else f"and rank {other.rank} does not"
    )
    message += ", so the ranks no longer agree on the names of their groups."
    call = line_of(site, "new_group is called here")
    same_line = site.lines == their_site.lines
    # From one line, the ranks are in different visits to it, so a branch around both may still be the cause.
    found = divergences(cluster, one, site, other, CallStack() if same_line else their_site)
    found = [each for each in found if not same_line or each.is_strong]
    return _Mismatch(counter, (one.rank, other.rank), message, found[0].place if found else line_of(site), call)
