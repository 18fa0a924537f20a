"""Who waits for whom in a hang."""

from __future__ import annotations

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.reporting import named, sentence

_GONE = {"left": "has destroyed its process group", "exited": "has exited", "absent": "exited before it joined"}


def describe(cluster: Cluster, knot: Knot) -> str:
    first = knot.calls[0]
    if knot.mismatched:
        one, other = sorted(disagreeing(knot), key=lambda call: call.rank)
        theirs = f"a different {other.title}" if other.title == one.title else other.title
        return f"Rank {one.rank} waits in {one.title} while rank {other.rank} waits in {theirs}."
    waiting = sentence(named((call.rank for call in knot.calls), "waits", "wait"))
    culprit = cluster.ranks[absentee(cluster, knot)]
    doing = _GONE.get(culprit.state) or (f"waits in {culprit.call.title}" if culprit.call else "never makes that call")
    if culprit.call and culprit.call.title == first.title:
        doing = doing.replace("waits in", "waits in a different")
    if not knot.missing:
        return f"{waiting} in {first.title}, which cannot start on rank {culprit.rank} because that {doing}."
    return f"{waiting} in {first.title} for rank {culprit.rank}, which {doing}."


def disagreeing(knot: Knot) -> tuple[Call, Call]:
    """Two calls that disagree. The first is what most ranks passed, and the second is the odd one."""
    first = knot.calls[0]
    unlike = [call for call in knot.calls if call.part.signature != first.part.signature] or knot.calls[1:] or [first]
    return (first, unlike[0]) if 2 * len(unlike) <= len(knot.calls) else (unlike[0], first)


def absentee(cluster: Cluster, knot: Knot) -> int:
    """The rank that holds the call up: it has not made it, or has made it behind another."""
    behind = [call.rank for call in knot.calls if (own := cluster.ranks[call.rank].call) and own.part is not call.part]
    ranks = knot.missing or behind or [knot.calls[-1].rank]
    return min(ranks, key=lambda rank: (cluster.ranks[rank].state not in _GONE, cluster.ranks[rank].state != "waiting"))
