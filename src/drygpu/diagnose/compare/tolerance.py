"""How large a difference rounding may have made.

The allowance begins with the dtype's precision and grows with the drift that has been seen, since training amplifies
it. Where that leaves doubt, it is measured instead: by how far the baseline moves when its first weights are nudged.
"""

from __future__ import annotations

import array
import collections
import math
from typing import get_args

from drygpu.diagnose.compare import metrics
from drygpu.diagnose.compare.pairs import SINGLE, Pair, Pairing, Quantity
from drygpu.diagnose.compare.traces import Trace
from drygpu.protocol.site import Site

BLIND = 0.4  # with a larger allowance, even a gradient of half the size would pass
_LEAST = 1e-4  # healthy float32 runs agree a hundred times better
_ROUNDINGS = 10  # epsilons of the dtype, since every layer rounds; only in half precision does this exceed `_LEAST`
_GROWTH = 4  # training amplifies a difference, so each step may multiply the largest one so far by this
_MOST_GROWTH = 0.15  # but add no more than this, or one step could take the allowance from small to `BLIND`
_FROM_WEIGHTS = 30  # a gradient is more sensitive than the weights that it is taken at, so it may differ more
_ADAPTIVE = 0.02  # of an update: Adam and its like turn the rounding of a tiny gradient into a full step
_DOUBTFUL = 1000  # times the allowance; in a small model, one ReLU that rounding has flipped can do that much
_AHEAD = 2  # steps to look ahead, since the nudged run may begin to drift a little later than ours


class Noise:
    """The largest differences between the baseline and its nudged runs, up to each step."""

    def __init__(self) -> None:
        self._sizes = {quantity: array.array("d") for quantity in get_args(Quantity)}
        self.metrics: dict[Site, float] = collections.defaultdict(float)

    def add(self, nudged: Trace, baseline: Trace) -> None:
        worst = dict.fromkeys(self._sizes, 0.0)
        for pair in Pairing(nudged, baseline, by_links=False).pairs():
            for line, size in metrics.sizes(pair).items():
                self.metrics[line] = max(self.metrics[line], size)
            for quantity, sizes in self._sizes.items() if pair.has_steps else ():
                worst[quantity] = max(worst[quantity], pair.size(quantity))
                if len(sizes) < pair.number:
                    sizes.append(0.0)
                sizes[pair.number - 1] = max(sizes[pair.number - 1], worst[quantity])

    def at(self, quantity: Quantity, number: int) -> float:
        sizes = self._sizes[quantity]
        return sizes[min(number + min(_AHEAD, number - 1), len(sizes)) - 1] if sizes else 0.0


def _grown(size: float) -> float:
    return min(_GROWTH * size, size + _MOST_GROWTH)


def nudge_for(rounding: float) -> float:
    """Well above float32's rounding, and in half precision enough to round some of the weights the other way."""
    return max(100 * SINGLE, rounding / 16)


class Tolerance:
    def __init__(self, noise: Noise | None) -> None:
        self.noise = noise
        self.base = _LEAST
        self.worst: dict[Quantity, float] = dict.fromkeys(get_args(Quantity), 0.0)  # of the steps that passed
        self._drift = 0.0
        self._number = 0

    def begin(self, pair: Pair) -> None:
        self.base, self._number = max(self.base, _ROUNDINGS * pair.rounding), pair.theirs.moment.number

    def passed(self, pair: Pair, quantity: Quantity, size: float) -> None:
        self.worst[quantity] = max(self.worst[quantity], size)
        if quantity == "update":
            self._drift = pair.drift

    def of(self, quantity: Quantity, pair: Pair) -> float:
        if self.noise:
            grown = _grown(self.noise.at("gradient", self._number))
        else:
            grown = max(_grown(self.worst["gradient"]), _FROM_WEIGHTS * self._drift)
        # Once the weights round differently, a share of the ReLUs flips, and each takes its whole gradient along.
        flips = 0.0 if pair.is_first or pair.rounding == SINGLE else 2 * math.sqrt(pair.rounding)
        allowed = max(self.base, grown, flips)
        if quantity == "gradient" or (pair.is_first and quantity != "update"):
            return allowed
        if pair.is_adaptive:  # a share of the elements changes its sign, and each of them by a full step
            allowed = max(allowed, _ADAPTIVE + 2 * math.sqrt(self.worst["gradient"]))
        return max(allowed, _grown(self.noise.at(quantity, self._number)) if self.noise else 2 * self.worst[quantity])

    def of_metric(self, line: Site, pair: Pair) -> float:
        return max(self.of("gradient", pair), _GROWTH * self.noise.metrics[line] if self.noise else 0.0)

    def is_doubtful(self, size: float, allowed: float) -> bool:
        """Whether a difference that nothing explains is small enough to be worth measuring the noise.

        Even a gradient with every sign flipped differs by only twice its length, so rounding never makes more.
        """
        return size < min(_DOUBTFUL * allowed, 2.0)

    @property
    def has_crept(self) -> bool:
        """Whether the runs have parted step by step. Rounding can do that, but so can a bug that sets in slowly."""
        # In float32 that is far above where the allowance began. In half precision it is one step short of `BLIND`.
        return self.noise is None and self.worst["gradient"] > (
            100 * _LEAST if self.base == _LEAST else BLIND - _MOST_GROWTH
        )
