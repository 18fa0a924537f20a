"""Sends and receives that never meet, or that meet only while a buffer is large enough."""

from __future__ import annotations

from collections.abc import Iterator

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.reporting import Reason, line_of, warning
from drygpu.findings import Finding

_KIND = "send-recv-deadlock"
_PAIR_UP = "Put the sends and receives in one batch_isend_irecv, or let one side send first while the other receives."


def batched_and_single(cluster: Cluster, knot: Knot) -> Reason | None:
    """Both ends of a transfer are posted, but on different communicators."""
    lone = [call for call in cluster.lone if call.peer is not None and not call.part.channel.gloo]
    for single in (call for call in lone if call.part.channel.is_of_pair):
        for batched in (call for call in lone if not call.part.channel.is_of_pair):
            are_both_ends = (single.rank, single.peer) == (batched.peer, batched.rank)
            fit = single.part.channel.group == batched.part.channel.group and single.part.call != batched.part.call
            if are_both_ends and fit and knot.calls[0].rank in (single.rank, batched.rank):
                message = (
                    f"Rank {single.rank} makes a single {single.name}, and rank {batched.rank} puts the other end in a "
                    "batch. NCCL runs the two on different communicators, so they never meet."
                )
                fix = "Use batch_isend_irecv on both ranks, or on neither."
                return Reason(_KIND, message, line_of(single.site), fix, (line_of(batched.site, "the batch"),))
    return None


def ring(cluster: Cluster, knot: Knot) -> Reason | None:
    """Every rank of a cycle is in a send or a receive for the next."""
    path: list[Call] = []
    call: Call | None = knot.calls[0]
    while call is not None and call.peer is not None and all(call.rank != seen.rank for seen in path):
        path.append(call)
        call = cluster.ranks[call.peer].call if cluster.ranks[call.peer].state == "waiting" else None
    if call is None or call.peer is None:
        return None
    cycle = path[[seen.rank for seen in path].index(call.rank) :]
    steps = [
        f"rank {each.rank} to {'send to' if each.part.call == 'send' else 'receive from'} {each.peer}" for each in cycle
    ]
    message = f"The ranks wait for each other: {', '.join(steps[:4])}{', and so on' if len(steps) > 4 else ''}."
    if any(each.name in ("isend", "irecv") for each in cycle):
        message += " NCCL runs isend and irecv in order too, unless they are batched."
    related = tuple(line_of(each.site, f"rank {each.rank} waits here") for each in cycle)
    return Reason(_KIND, message, line_of(cycle[0].site), _PAIR_UP, related)


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for send in cluster.buffered[:1]:
        message = (
            f"Rank {send.rank}'s {send.name} to rank {send.peer} has no receive to meet it when it is needed. That "
            "passes only while the message fits NCCL's buffers, so it may hang at another size or on another network."
        )
        yield warning(_KIND, message, line_of(send.site), _PAIR_UP, sorted({each.rank for each in cluster.buffered}))
