"""What the processes of a run under --shapes-only agree on: which ranks run, and what they say of made-up values."""

from __future__ import annotations

import enum
from typing import NamedTuple

from drygpu.protocol.site import Site
from drygpu.settings import Settings

MOST_CHOSEN_RANKS = 8  # the most live ranks that drygpu starts unasked; each takes about half a GiB of the host
_FEW_RANKS, _FEW_NODES = 4, 2  # in a job up to this size, mirroring would save one process at most


class Values(enum.IntEnum):
    """What a tensor holds, as `Values` in csrc/core.h. Made-up values are stand-ins, or were computed from some."""

    REAL = 0
    MADE_UP = 1
    HOLLOW = 2


class MadeUpRead(NamedTuple):
    """The host read a made-up value while this line of the user's ran."""

    line: Site | None
    as_condition: bool


class Mirrored(NamedTuple):
    """This process is one of the few ranks of its job that run."""

    live: tuple[int, ...]
    size: int


class NeedsRanks(NamedTuple):
    """The job can be checked only with these ranks live. The process waits for the launcher to start it again."""

    ranks: tuple[int, ...]


def live_ranks(settings: Settings, size: int, nodes: int) -> tuple[int, ...]:
    """The ranks that run, of a job with `size` ranks on `nodes` nodes: the first, its neighbour and the last."""
    if settings.live_ranks:
        return tuple(rank for rank in settings.live_ranks if rank < size)
    if size <= _FEW_RANKS and nodes <= _FEW_NODES:
        return tuple(range(size))
    return (0, 1, size - 1) if size > nodes else (0, size - 1)


def live_nodes(settings: Settings) -> tuple[int, ...]:
    """The nodes that can hold a live rank, whether the command starts a rank for each GPU or one for each node."""
    if not settings.live_ranks:
        return tuple(sorted({0, settings.nodes - 1}))
    candidates = {*settings.live_ranks, *(rank // max(settings.gpus, 1) for rank in settings.live_ranks)}
    return tuple(sorted(node for node in candidates if node < settings.nodes))
