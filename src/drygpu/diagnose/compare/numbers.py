"""Arithmetic on sketches: whole tensors from their shards, how far two runs are apart, and by what factor."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction

from drygpu.protocol.training import WIDTH, Part, Sketch

ZERO: Sketch = (0.0,) * WIDTH
Sketches = Mapping[str, Sketch]  # by the tensor's name
_MOST_NAMED = 3  # tensors, so that a message stays one short sentence


class Whole:
    """One tensor, from the parts that the ranks hold of it."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, list[Sketch]] = {}  # of each piece

    def add(self, part: Part) -> None:
        self._copies.setdefault(part.piece, []).append(part.sketch)

    @property
    def is_sharded(self) -> bool:
        return len(self._copies) > 1

    @functools.cached_property
    def value(self) -> Sketch:
        """As the lowest ranks hold it."""
        return total(copies[0] for copies in self._copies.values())

    @functools.cached_property
    def spread(self) -> float:
        """How far apart copies are that should be equal."""
        pairs = ((copies[0], copy) for copies in self._copies.values() for copy in copies[1:])
        return max((distance(one, other) for one, other in pairs), default=0.0)

    def summed(self, *, average: bool) -> Sketch:
        """What an all-reduce of the copies would give."""
        return total(scaled(total(each), 1 / len(each) if average else 1) for each in self._copies.values())


def total(sketches: Iterable[Sketch]) -> Sketch:
    return functools.reduce(lambda one, other: list(map(operator.add, one, other)), sketches)


def scaled(sketch: Sketch, factor: float) -> Sketch:
    return [number * factor for number in sketch]


def minus(one: Sketch, other: Sketch) -> Sketch:
    return list(map(operator.sub, one, other))


def length(*sketches: Sketch) -> float:
    return math.hypot(*(math.hypot(*each) for each in sketches))


def distance(one: Sketch, other: Sketch) -> float:
    """Two tensors that have both overflowed count as equal."""
    if math.isfinite(found := math.dist(one, other)):
        return found
    return math.inf if math.isfinite(length(one)) or math.isfinite(length(other)) else 0.0


def relative(amount: float, scale: float) -> float:
    if amount <= 0:
        return 0.0
    return amount / scale if math.isfinite(amount) and 0 < scale < math.inf else math.inf


def gaps(
    ours: Sketches,
    theirs: Sketches,
    floor: float,
    least: Mapping[str, float] | None = None,
    slack: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Each tensor's distance beyond its `slack`, over its length in the baseline.

    A tensor that is nearly zero holds mostly rounding, so no length counts as less than its `least`, or than `floor`
    times that of all the tensors together. A tensor that one run lacks is zero there.
    """
    lowest = floor * (length(*theirs.values()) or length(*ours.values()))
    found = {}
    for name in {**theirs, **ours}:
        one, other = ours.get(name, ZERO), theirs.get(name, ZERO)
        scale = max(length(other), lowest, (least or {}).get(name, 0.0)) or length(one)
        found[name] = relative(distance(one, other) - (slack or {}).get(name, 0.0), scale)
    return found


def overall(ours: Sketches, theirs: Sketches) -> float:
    """The relative distance of all the tensors together."""
    apart = math.hypot(*(distance(ours.get(name, ZERO), theirs.get(name, ZERO)) for name in {**ours, **theirs}))
    return relative(apart, length(*theirs.values()) or length(*ours.values()))


def factor(ours: Sketches, theirs: Sketches, names: Iterable[str], tolerance: float) -> float | None:
    """The one number by which these tensors are multiples of the baseline's, if there is one."""
    pairs = [(ours.get(name, ZERO), theirs.get(name, ZERO)) for name in names]
    square = length(*(other for _, other in pairs)) ** 2
    if not 0 < square < math.inf:
        return None
    found = sum(sum(map(operator.mul, one, other)) for one, other in pairs) / square
    rest = math.hypot(*(math.dist(one, scaled(other, found)) for one, other in pairs)) / math.sqrt(square)
    return found if rest <= tolerance * abs(found) and abs(found - 1) > tolerance else None


def is_near(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))


def times(ratio: float, tolerance: float) -> str:
    """ "exactly 1/2 of", "exactly 4 times" or "0.83 times"."""
    if not ratio:
        return "zero, unlike"
    simple = Fraction(1, round(1 / ratio)) if abs(ratio) < 1 else Fraction(round(ratio))
    if simple != 1 and is_near(float(simple), ratio, tolerance):
        return f"exactly {simple} {'of' if abs(simple) < 1 else 'times'}"
    return f"{ratio:.{max(3, 2 - math.floor(math.log10(abs(ratio - 1) or 1)))}g} times"


def listed(names: Sequence[str]) -> str:
    shown = [f"`{name}`" for name in names[:_MOST_NAMED]]
    shown += [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
