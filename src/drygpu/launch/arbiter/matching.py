"""The ranks of one job, and how their calls pair up: in order on each channel, once nothing is ahead of them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drygpu.protocol import wire
from drygpu.protocol.site import CallStack, Site

Lines = tuple[Site, ...]

LARGEST_BUFFERED = 4 << 20  # NCCL_BUFFSIZE: a send of more cannot end before its receive has begun
# These bound the memory of a long job. Labels can change with each step, and one place must not use up all the room.
_MOST_PAIRINGS, _MOST_OF_ONE_PLACE = 256, 16


class Seat(NamedTuple):
    """One member's share of a slot."""

    operation: Operation
    part: wire.Part


@dataclass(eq=False)
class Rank:
    number: int
    tell: Callable[[tuple[Any, ...]], None]
    node: int = 0
    pid: int = 0
    open: dict[int, Operation] = field(default_factory=dict)
    waits: dict[int, wire.Wait] = field(default_factory=dict)
    uncollected: dict[int, list[Slot]] = field(default_factory=dict)  # with payloads in files that it has yet to read
    visited: dict[Lines, CallStack] = field(default_factory=dict)
    notes: dict[type, dict[Any, Any]] = field(default_factory=lambda: collections.defaultdict(dict))
    timeouts: dict[str, float] = field(default_factory=dict)  # by group
    left: dict[str | None, wire.Leave] = field(default_factory=dict)  # the groups that it destroyed; None for all
    left_at: dict[str | None, float] = field(default_factory=dict)
    clean: bool | None = None  # whether it announced a successful exit; None until it announces one
    dead: bool = False
    last_wait: int | None = None

    @property
    def blocked(self) -> bool:
        waits = self.waits.values()
        return any(wait.alone for wait in waits) and all(wait.operation in self.open for wait in waits)

    @property
    def crashed(self) -> bool:
        return self.clean is False or (self.dead and not self.clean)


@dataclass(eq=False)
class Operation:
    rank: Rank
    post: wire.Post
    site: CallStack
    lines: Lines
    slots: list[Slot] = field(default_factory=list)
    unmatched: set[Slot] = field(default_factory=set)
    buffered: set[Slot] = field(default_factory=set)
    ahead: set[Operation] = field(default_factory=set)  # these must end before it can start
    behind: list[Operation] = field(default_factory=list)  # these wait for it to end
    unset_at: float = 0.0  # for a wait on a store, when its keys were last seen to be missing

    @property
    def awaits_key(self) -> bool:
        return any(slot.channel.purpose == "key" for slot in self.slots)

    def small_sends(self) -> list[Slot]:
        """The sends that fit in NCCL's buffers, and so might end before any receive is posted."""
        return [
            slot
            for slot, part in zip(self.slots, self.post.parts, strict=True)
            if slot in self.unmatched and part.call == "send" and not part.channel.gloo and not slot.mismatched
            if part.channel.purpose == "transfer"  # and not the meeting that makes a pair's communicator
            if sum(part.signature.counts) * part.signature.itemsize <= LARGEST_BUFFERED
        ]


@dataclass(eq=False)
class Slot:
    """The nth call on a channel, as each member has posted it."""

    channel: wire.Channel
    index: int
    seats: dict[int, Seat] = field(default_factory=dict)
    mismatched: bool = False
    unread: int = 0  # how many members have yet to read the payloads

    @property
    def missing(self) -> list[int]:
        return [member for seat, member in enumerate(self.channel.members) if seat not in self.seats]

    @property
    def payloads(self) -> tuple[wire.Payload, ...]:
        return tuple(self.seats[seat].part.payload for seat in range(len(self.channel.members)))


class Job:
    def __init__(self, meeting: str, size: int, agent: int | None = None, live: Sequence[int] | None = None) -> None:
        self.meeting, self.size, self.agent = meeting, size, agent
        self.live = live or range(size)  # the ranks that are processes
        self.ranks: dict[int, Rank] = {}
        self.absent: set[int] = set()  # the ranks whose processes ended before they joined
        self.open: dict[Operation, None] = {}  # oldest first
        self.stores = {wire.DEFAULT_STORE}  # those that only the job's own processes use
        self.has_helpers = True  # whether a rank may have a child that could set a key
        self.matched = 0
        self.changed = False  # since it was last analysed
        self.pairings: dict[object, Slot] = {}  # collectives that matched though the ranks stood at different places
        self.buffered: dict[Lines, Slot] = {}  # the sends that were let end without a receive
        self._slots: dict[tuple[wire.Channel, int], Slot] = {}
        self._posted: collections.Counter[tuple[wire.Channel, int]] = collections.Counter()
        self._variants: collections.Counter[object] = collections.Counter()

    @property
    def awaits_key(self) -> bool:
        return any(operation.awaits_key for operation in self.open)

    def post(self, rank: Rank, post: wire.Post, site: CallStack) -> None:
        operation = Operation(rank, post, site, site.lines)
        rank.open[post.number], self.open[operation] = operation, None
        rank.visited.setdefault(operation.lines, site)
        operation.ahead = {rank.open[number] for number in post.after if number in rank.open}
        for earlier in operation.ahead:
            earlier.behind.append(operation)
        for part in post.parts:
            index = self._posted[part.channel, part.seat]
            self._posted[part.channel, part.seat] += 1
            slot = self._slots.get((part.channel, index)) or Slot(part.channel, index, unread=len(part.channel.members))
            self._slots[part.channel, index] = slot
            slot.mismatched = slot.mismatched or not all(agree(part, other) for _, other in slot.seats.values())
            slot.seats[part.seat] = Seat(operation, part)
            operation.slots.append(slot)
            operation.unmatched.add(slot)
        self._advance([operation])

    def buffer(self, operation: Operation, slot: Slot) -> None:
        """Let a send end without its receive."""
        self.buffered.setdefault(operation.lines, slot)
        operation.unmatched.discard(slot)
        operation.buffered.add(slot)
        slot.unread -= 1
        self._advance([operation])

    def withdraw(self, operation: Operation) -> None:
        for slot in operation.slots:
            del self._slots[slot.channel, slot.index]
        operation.buffered, operation.unmatched = operation.unmatched, set()  # so that it brings no payloads
        self._advance([operation])

    def lone_transfers(self) -> list[Seat]:
        """The sends and receives whose other end has not been posted."""
        seats = (seat for slot in self._slots.values() if slot.missing for seat in slot.seats.values())
        return [seat for seat in seats if seat.part.call in ("send", "recv")]

    def collected(self, rank: Rank, number: int) -> None:
        for slot in rank.uncollected.pop(number, ()):
            slot.unread -= 1
            for operation, part in slot.seats.values() if not slot.unread else ():
                if part.payload.file:
                    operation.rank.tell(wire.Free(part.payload.file))

    def abort(self, rank: Rank, reason: str) -> None:
        for operation in rank.open.values():
            rank.tell(wire.Abort(operation.post.number, reason))
            del self.open[operation]
        rank.open.clear()

    def _advance(self, ready: list[Operation]) -> None:
        while ready:
            operation = ready.pop()
            if operation.ahead or operation not in self.open:
                continue
            for slot in list(operation.unmatched):
                members = [member for member, _ in slot.seats.values()]
                full = len(slot.seats) == len(slot.channel.members)
                if full and not slot.mismatched and not any(member.ahead for member in members):
                    self._match(slot)
                    ready += [member for member in members if member is not operation]
            if not operation.unmatched:
                self._finish(operation)
                for later in operation.behind:
                    later.ahead.discard(operation)
                ready += operation.behind
                operation.behind = []

    def _match(self, slot: Slot) -> None:
        del self._slots[slot.channel, slot.index]
        operations = [operation for operation, _ in slot.seats.values()]
        for operation in operations:
            operation.unmatched.discard(slot)
        self.matched += slot.channel.purpose != "connect"
        if slot.channel.purpose == "collective" and len({(each.lines, each.post.labels) for each in operations}) > 1:
            places = frozenset((each.rank.number, each.lines) for each in operations)
            key = (places, frozenset((each.rank.number, each.post.labels) for each in operations))
            has_room = len(self.pairings) < _MOST_PAIRINGS and self._variants[places] < _MOST_OF_ONE_PLACE
            if has_room and key not in self.pairings:
                self._variants[places] += 1
                self.pairings[key] = slot

    def _finish(self, operation: Operation) -> None:
        rank, number = operation.rank, operation.post.number
        del self.open[operation], rank.open[number]
        payloads = tuple(() if slot in operation.buffered else slot.payloads for slot in operation.slots)
        on_disk = [slot for slot, got in zip(operation.slots, payloads, strict=True) if any(each.file for each in got)]
        if on_disk:
            rank.uncollected[number] = on_disk
        rank.tell(wire.Done(number, payloads))


def agree(one: wire.Part, other: wire.Part) -> bool:
    """Whether two ranks' calls make sense together. NCCL does not check: it hangs, or corrupts the data."""
    mine, theirs = one.signature, other.signature
    if (mine.operation, mine.root, mine.reduction) != (theirs.operation, theirs.root, theirs.reduction):
        return False
    as_bytes = "uint8" in (mine.dtype, theirs.dtype) and not mine.reduction  # a deliberate view of the same memory
    if mine.dtype != theirs.dtype and not as_bytes:
        return False
    if mine.expects:
        sent, received = mine.counts[other.seat] * mine.itemsize, mine.expects[other.seat] * mine.itemsize
        return (sent, received) == (
            theirs.expects[one.seat] * theirs.itemsize,
            theirs.counts[one.seat] * theirs.itemsize,
        )
    return [count * mine.itemsize for count in mine.counts] == [count * theirs.itemsize for count in theirs.counts]
