"""How messages name and count things."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable


def spans(numbers: Iterable[int]) -> str:
    """As in "0, 1, 4-7". Three or more in a row become a range."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts)


def numbered(noun: str, numbers: Collection[int]) -> str:
    """As in "rank 1" and "ranks 0-3"."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans(numbers)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
