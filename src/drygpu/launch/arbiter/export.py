"""Copies the arbiter's state into plain data, which the diagnosis reads without holding the arbiter's lock."""

from __future__ import annotations

from collections.abc import Iterable

from drygpu.diagnose.cluster import Call, Cluster, Hang, Knot, Standing
from drygpu.launch.arbiter.matching import Job, Operation, Rank, Slot
from drygpu.launch.arbiter.proof import Proof
from drygpu.protocol import wire
from drygpu.protocol.site import CallStack


def hang(job: Job, proof: Proof, *, certain: bool) -> Hang:
    def distance_from_fault(slot: Slot) -> int:
        """Lowest for the call that is most likely the fault itself. The others may only be waiting behind it."""
        gone = any(_state(job, number) in ("exited", "left", "absent") for number in slot.missing)
        purpose = slot.channel.purpose
        return 0 if slot.mismatched or purpose == "key" else 1 if gone else 2 if purpose == "connect" else 3

    slots = [slot for each in proof.doomed if proof.can_start(each) for slot in each.slots if slot in each.unmatched]
    return Hang(cluster(job, proof.doomed), _knot(min(slots, key=distance_from_fault)), certain)


def broken(job: Job, slot: Slot) -> Hang:
    return Hang(cluster(job, job.open), _knot(slot), certain=True)


def cluster(job: Job, unfinished: Iterable[Operation]) -> Cluster:
    oldest: dict[Rank, Operation] = {}
    for operation in unfinished:
        oldest.setdefault(operation.rank, operation)
    standings = {}
    for number in job.live:
        standings[number] = standing = Standing(number, _state(job, number))
        if rank := job.ranks.get(number):
            wait = next(iter(rank.waits.values()), None)
            standing.node, standing.visited = rank.node, dict(rank.visited)
            standing.notes = {kind: dict(notes) for kind, notes in rank.notes.items()}
            standing.site = wait.site if wait else rank.left[None].site if None in rank.left else CallStack()
            if first := oldest.get(rank):
                parts = zip(first.slots, first.post.parts, strict=True)
                standing.call = _call(first, next(part for slot, part in parts if slot in first.unmatched))
    buffered = [_call(*slot.seats[0]) for slot in job.buffered.values()]
    pairings = [_knot(slot).calls for slot in job.pairings.values()]
    return Cluster(standings, pairings, buffered, [_call(*seat) for seat in job.lone_transfers()])


def _state(job: Job, number: int) -> str:
    rank = job.ranks.get(number)
    if rank is None:
        return "absent" if number in job.absent else "starting"
    if rank.waits:
        return "waiting"
    return "crashed" if rank.crashed else "exited" if rank.dead else "left" if None in rank.left else "running"


def _knot(slot: Slot) -> Knot:
    """The calls that have started come first."""
    seats = sorted(slot.seats, key=lambda seat: (bool(slot.seats[seat].operation.ahead), seat))
    return Knot([_call(*slot.seats[seat]) for seat in seats], slot.missing, slot.mismatched)


def _call(operation: Operation, part: wire.Part) -> Call:
    post = operation.post
    return Call(operation.rank.number, part, operation.site, dict(post.labels), post.handling)
