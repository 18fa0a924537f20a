"""Which of this run's tensors is which of the first run's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from drygpu.machine.compare.tensors import Tracked
from drygpu.protocol.training import Entry

Ranks = Mapping[int, Sequence[Entry]]
Pairs = dict[tuple[int, str], Tracked]  # by the first run's rank and name


def match(theirs: Ranks, mine: Sequence[Tracked], is_equal: Callable[[Entry, Tracked], bool]) -> Pairs:
    """The first way that accounts for every trained parameter of both runs, or else the one that comes nearest."""
    named = _by_name(theirs, mine)
    if not unmatched(theirs, mine, named):
        return named
    ways = (*_by_order(theirs, mine), _by_value(theirs, mine, named, is_equal), named)
    best = min(ways, key=lambda pairs: len(unmatched(theirs, mine, pairs)))
    return {key: each for key, each in named.items() if each.role == "other"} | best


def unmatched(theirs: Ranks, mine: Sequence[Tracked], pairs: Pairs) -> list[str]:
    found = {each.name for each in pairs.values()}
    names = [each.name for each in mine if each.role == "trained" and each.name not in found]
    entries = ((rank, each) for rank, listed in theirs.items() for each in listed)
    names += [each.name for rank, each in entries if each.role == "trained" and (rank, each.name) not in pairs]
    return list(dict.fromkeys(names))


def split_axis(entry: Entry, own: Tracked) -> int | None:
    """The axis along which the program itself has cut this parameter into equal parts for its ranks."""
    if len(entry.shape) != len(own.shape) or own.role == "buffer" or own.flat or not math.prod(entry.shape):
        return None
    axes = [axis for axis, (part, whole) in enumerate(zip(entry.shape, own.shape, strict=True)) if part != whole]
    return axes[0] if len(axes) == 1 and own.shape[axes[0]] % entry.shape[axes[0]] == 0 else None


def _fits(entry: Entry, own: Tracked) -> bool:
    return entry.shape == own.shape or split_axis(entry, own) is not None


def _by_name(theirs: Ranks, mine: Sequence[Tracked]) -> Pairs:
    names = {each.name: each for each in mine}
    entries = ((rank, each) for rank, listed in theirs.items() for each in listed if each.name in names)
    return {(rank, each.name): names[each.name] for rank, each in entries if _fits(each, names[each.name])}


def _by_order(theirs: Ranks, mine: Sequence[Tracked]) -> Iterator[Pairs]:
    """The ranks as pipelines of one stage, of two and so on, whose stages are neighbours or lie a stride apart."""
    ranks, own = list(theirs), [each for each in mine if each.role != "other"]
    for stages in (count for count in range(1, len(ranks) + 1) if len(ranks) % count == 0):
        copies = len(ranks) // stages
        strided = [ranks[copy::copies] for copy in range(copies)]
        for pipelines in (strided, [ranks[copy * stages : (copy + 1) * stages] for copy in range(copies)]):
            pairs: Pairs = {}
            for pipeline in pipelines:
                row = [(rank, each) for rank in pipeline for each in theirs[rank] if each.role != "other"]
                if len(row) == len(own) and all(_fits(a, b) for (_, a), b in zip(row, own, strict=True)):
                    pairs |= {(rank, entry.name): each for (rank, entry), each in zip(row, own, strict=True)}
            yield pairs


def _by_value(
    theirs: Ranks, mine: Sequence[Tracked], named: Pairs, is_equal: Callable[[Entry, Tracked], bool]
) -> Pairs:
    """Of several with equal values, such as biases of zero, the one that follows the last match is meant."""
    pairs: Pairs = {}
    for rank, entries in theirs.items():
        last = -1
        for entry in (each for each in entries if each.role != "other"):
            equal = [place for place, each in enumerate(mine) if each.shape == entry.shape and is_equal(entry, each)]
            if equal:
                last = min(equal, key=lambda place: (place - last - 1) % len(mine))
                pairs[rank, entry.name] = mine[last]
            elif (rank, entry.name) in named:
                pairs[rank, entry.name] = named[rank, entry.name]
    return pairs
