"""What ranks and the arbiter say to each other. Both ends are this run's own, on a socket in its private folder."""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Protocol

from drygpu.protocol.shapes import Values
from drygpu.protocol.site import CallStack, Site

_HEADER = 4
DEFAULT_STORE = "default"  # the default group's store, whose keys have a prefix that only the ranks use


def address(folder: str | os.PathLike[str]) -> str:
    return os.path.join(folder, "arbiter")


# ---- Calls

PAIR, COMPARISON = 1, 2  # the numbers of the channels on which ranks meet, besides 0 for the group's communicators


class Channel(NamedTuple):
    """A queue of calls that pair up in order. Each member has a seat; a send is seat 0 and its receive seat 1.

    A wait for a key of a store pairs up with nothing. Its `group` names the store, and any member can end it.
    """

    group: str
    members: tuple[int, ...]  # global ranks
    purpose: Literal["connect", "collective", "transfer", "key"]
    number: int = 0  # which communicator of the group, gloo's tag, or the rank that waits for a key
    gloo: bool = False

    @property
    def is_of_pair(self) -> bool:
        """Whether it uses the communicator that two ranks make for their single sends and receives."""
        return not self.gloo and (self.purpose, self.number) in (("connect", PAIR), ("transfer", 0))


class Signature(NamedTuple):
    """What the members of a call must agree on."""

    operation: str
    dtype: str = ""
    counts: tuple[int, ...] = ()
    itemsize: int = 1
    root: int | None = None  # a global rank
    reduction: str = ""
    expects: tuple[int, ...] = ()  # for all_to_all, where `counts` is what goes to each member
    keys: tuple[str, ...] = ()  # those that a store lacks


class Payload(NamedTuple):
    """The tensors that a rank put into a call, end to end: the bytes themselves, or the file that holds them."""

    offsets: tuple[int, ...] = ()
    data: bytes = b""
    file: str | None = None
    values: Values = Values.REAL  # a hollow payload has no bytes


class Part(NamedTuple):
    channel: Channel
    seat: int
    call: str  # as the user knows it: a barrier's signature says all_reduce
    signature: Signature
    payload: Payload = Payload()
    origin: Site | None = None  # where the tensor was allocated


# ---- From a rank


class Join(NamedTuple):
    """This process starts a default process group. Ranks with the same `meeting` and `size` belong together."""

    meeting: str
    rank: int
    size: int
    pid: int
    node: int
    agent: int | None = None  # the pid of torchrun, if it started every rank of the job
    live: tuple[int, ...] | None = None  # the ranks that run, if the others are mirrored


class Define(NamedTuple):
    """Gives a call stack a number, which each later Post sends in its place."""

    number: int
    site: CallStack


class Post(NamedTuple):
    """A call, or a batch of them. It cannot start before the operations in `after` have ended."""

    number: int
    parts: tuple[Part, ...]
    after: tuple[int, ...] = ()
    site: int = 0
    labels: tuple[tuple[str, str], ...] = ()  # the strings in the caller's variables
    handling: str | None = None  # the exception in flight


class Wait(NamedTuple):
    """A thread cannot go on until an operation ends. A real host would wait only where `how` is "host".

    "stream": the GPU would wait, and the host go on. "eager": neither would, but drygpu needs the memory now.
    """

    thread: int
    operation: int
    how: Literal["host", "stream", "eager"] = "host"
    site: CallStack = CallStack()
    alone: bool = True  # no other thread of the rank could post anything


class Resume(NamedTuple):
    thread: int


class Serves(NamedTuple):
    """The rank runs the server of a TCPStore, and has declared how many processes use it."""

    store: str
    users: int | None


class Unset(NamedTuple):
    """The keys that an operation waits for were still missing at this time of the monotonic clock."""

    operation: int
    time: float


class Withdraw(NamedTuple):
    """A wait for keys is over."""

    operation: int


class Collected(NamedTuple):
    """The rank has read what an operation brought."""

    operation: int


class Leave(NamedTuple):
    """A group is destroyed: `group`, or all of them."""

    group: str | None
    site: CallStack = CallStack()
    failing: bool = False


class Exit(NamedTuple):
    clean: bool


class Observation(Protocol):
    @property
    def key(self) -> Hashable: ...


class Note(NamedTuple):
    """One of `observations`. The arbiter keeps the latest of each type and key, to compare the ranks."""

    observation: Observation


class Patience(NamedTuple):
    """How long the calls of a group may wait before a real job is aborted."""

    group: str
    seconds: float


# ---- From the arbiter


class Done(NamedTuple):
    operation: int
    payloads: tuple[tuple[Payload, ...], ...]  # for each part, for each seat


class Free(NamedTuple):
    """Everyone has read this file."""

    file: str


NO_LIVE_RANK_SETS_IT = "only a mirrored rank can set the key"  # the reason for an Abort


class Abort(NamedTuple):
    operation: int
    reason: str


def encode(message: tuple[Any, ...]) -> bytes:
    body = pickle.dumps(message, protocol=5)
    return len(body).to_bytes(_HEADER, "little") + body


class Reader:
    """Turns a socket's bytes back into messages."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def available(self) -> list[Any] | None:
        """The messages that have arrived, without blocking. None once the other end is gone."""
        try:
            received = self._connection.recv(1 << 17, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except OSError:
            return None
        if not received:
            return None
        self._buffer += received
        messages = []
        while len(self._buffer) >= (end := _HEADER + int.from_bytes(self._buffer[:_HEADER], "little")):
            messages.append(pickle.loads(self._buffer[_HEADER:end]))
            del self._buffer[:end]
        return messages
