"""Proves a hang.

It supposes that each rank that is not blocked will make whatever calls the others need. An operation that cannot end
even then will never end.
"""

from __future__ import annotations

from drygpu.launch.arbiter.matching import Job, Operation, Rank, Slot

# A rank that has destroyed a group will never call on it again. It gets these seconds to raise an error first, because
# the error would explain more than the hang.
_TIME_TO_FAIL = 0.5


class Proof:
    """`doomed`: the operations that can never end. `stuck`: the ranks that wait for one.

    `buffering` supposes that NCCL swallows every small send. `lazy` supposes that a rank which waits only because
    drygpu computes eagerly goes on, as a real host would. Without `keys`, every awaited key of a store is
    supposed to come.
    """

    def __init__(self, job: Job, now: float, *, buffering: bool = False, lazy: bool = False, keys: bool = True) -> None:
        self._job, self._now, self._buffering, self._lazy, self._keys = job, now, buffering, lazy, keys
        self._free = {rank for rank in job.ranks.values() if not rank.blocked or self._waits_as(rank, "eager")}
        self.doomed = dict.fromkeys(job.open)
        while self._release():
            pass
        self.stuck = [
            rank
            for rank in job.ranks.values()
            if any(rank.open.get(wait.operation) in self.doomed for wait in rank.waits.values())
        ]

    def _release(self) -> bool:
        before = len(self.doomed)
        for operation in list(self.doomed):
            swallowed = operation.small_sends() if self._buffering else ()
            needed = (slot for slot in operation.unmatched if slot not in swallowed)
            if self.can_start(operation) and all(map(self._can_match, needed)):
                del self.doomed[operation]
                if any(wait.operation == operation.post.number for wait in operation.rank.waits.values()):
                    self._free.add(operation.rank)
        return len(self.doomed) < before

    def can_start(self, operation: Operation) -> bool:
        return not any(earlier in self.doomed for earlier in operation.ahead)

    def _can_match(self, slot: Slot) -> bool:
        if slot.channel.purpose == "key":
            by_outsider = not self._keys or self._job.has_helpers or slot.channel.group not in self._job.stores
            return by_outsider or any(map(self._can_set, slot.channel.members))
        if slot.mismatched or not all(self.can_start(operation) for operation, _ in slot.seats.values()):
            return False
        return all(self._can_post(member, slot) for member in slot.missing)

    def _can_post(self, number: int, slot: Slot) -> bool:
        rank = self._job.ranks.get(number)
        if rank is None:
            return number not in self._job.absent
        closing = rank.dead or None in rank.left or slot.channel.group in rank.left
        if closing and slot.channel.gloo and slot.channel.purpose != "connect":
            return True  # the call ends without this rank, because gloo raises an error when the connection closes
        if self._is_gone(rank, slot.channel.group):
            return False
        return rank in self._free or (slot.channel.gloo and self._waits_as(rank, "stream"))

    def _can_set(self, number: int) -> bool:
        """Whether a rank could still set a key. For that it needs neither a process group nor its GPU."""
        rank = self._job.ranks.get(number)
        if rank is None:
            return number not in self._job.absent
        return not rank.dead and (rank in self._free or self._waits_as(rank, "stream"))

    def _is_gone(self, rank: Rank, group: str) -> bool:
        times = (rank.left_at[name] for name in (group, None) if name in rank.left and not rank.left[name].failing)
        return rank.dead or any(self._now - at > _TIME_TO_FAIL for at in times)

    def _waits_as(self, rank: Rank, how: str) -> bool:
        return self._lazy and any(wait.how == how for wait in rank.waits.values())


def settle(job: Job, now: float) -> Proof:
    """A hang among the collectives comes first: a rank that waits for a key may only be waiting for that to end."""
    proof = _settle(job, now, keys=False)
    return proof if proof.stuck or not job.awaits_key else _settle(job, now, keys=True)


def _settle(job: Job, now: float, *, keys: bool) -> Proof:
    """The proof that is left after letting small sends go unreceived, wherever that frees a rank."""
    while True:
        proof = Proof(job, now, keys=keys)
        if not proof.stuck or len((lenient := Proof(job, now, buffering=True, keys=keys)).stuck) == len(proof.stuck):
            return proof
        sends = [(each, slot) for each in proof.doomed if not each.ahead for slot in each.small_sends()]
        if not sends:  # they have yet to start
            return lenient
        job.buffer(*sends[0])
