"""Ranks that overwrite one file, with no communication between them that would make them take turns."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.reporting import line_of, named, sentence, warning
from drygpu.findings import Finding
from drygpu.protocol.observations import FileWrite

_FIX = (
    "Write it on one rank, under `if dist.get_rank() == 0:`, with a barrier before any other rank reads it. "
    "If each rank has its own content, put the rank in the file's name."
)


class _Write(NamedTuple):
    rank: int
    seen: FileWrite


def warnings(cluster: Cluster) -> Iterator[Finding]:
    by_file: dict[tuple[int, str], list[_Write]] = {}  # by node too, since a node may have its own disk
    for rank in cluster.ranks.values():
        for write in rank.noted(FileWrite).values():
            by_file.setdefault((rank.node, write.path), []).append(_Write(rank.rank, write))
    for (_, path), writes in by_file.items():
        clashes = [pair for pair in itertools.combinations(writes, 2) if _at_once(*pair)]
        if clashes and not _is_marker(path):
            (_, first), (_, second) = clashes[0]
            ranks = tuple(sorted({rank for pair in clashes for rank, _ in pair}))
            message = (
                f"{sentence(named(ranks))} write {os.path.basename(path)} at the same time. Each empties the file "
                "and fills it again, so it can end up with parts from several, or be read while it is incomplete."
            )
            callers = [frame.site.location("called from here") for frame in first.site.frames[-2:-1]]
            related = (line_of(second.site, "another rank writes it here"), *callers)
            yield warning("concurrent-file-write", message, line_of(first.site), _FIX, ranks, *related)


def _at_once(one: _Write, other: _Write) -> bool:
    """Whether both ranks had made the same number of calls in every group that they share."""
    mine, theirs = (
        {members: count for members, count in write.seen.collectives if one.rank in members and other.rank in members}
        for write in (one, other)
    )
    return one.rank != other.rank and mine == theirs


def _is_marker(path: str) -> bool:
    """A lock, or a file that only has to exist."""
    try:
        return path.endswith("lock") or not os.path.getsize(path)
    except OSError:
        return False
