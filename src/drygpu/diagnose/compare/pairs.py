"""Goes through two runs in step, and measures how far apart they are. It judges nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from drygpu.diagnose.compare import numbers
from drygpu.diagnose.compare.numbers import ZERO, Sketches, Whole
from drygpu.diagnose.compare.traces import Moment, Trace
from drygpu.protocol.training import Clue, Entry, Part, Sketch

Field = Literal["after_backward", "unclipped", "gradients", "before", "after"]
# "edit" is a change of the weights outside the optimizer, and "state" one of the tensors that are not trained.
Quantity = Literal["edit", "gradient", "update", "state"]

SINGLE = 2.0**-23  # float32's epsilon
_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
STORING = 4  # epsilons by which a stored weight may be off, since an optimizer's step rounds it several times
# A small gradient is a sum of larger terms, and carries their rounding. So it is judged as if it had at least this
# share of the whole gradient (in half precision three times as much), and this share of its own peak.
_FLOOR = 0.01
FADING = 0.1
_MOSTLY_ROUNDING = 0.05  # a gradient that is off by more has no sign that an adaptive optimizer could rely on


@dataclass
class Side:
    """What is remembered of one run from step to step. Tensors go by the names that they have in the baseline."""

    trace: Trace
    name_of: Callable[[int, str], str | None]  # from a rank and its own name; None if the other run lacks it
    entries: dict[tuple[int, str], Entry] = field(default_factory=dict)
    is_seeded: bool = False
    latest: dict[str, Sketch] = field(default_factory=dict)

    def described(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for (rank, name), entry in self.entries.items():
            if shared := self.name_of(rank, name):
                found.setdefault(shared, []).append(entry)
        return found

    def at_start(self) -> dict[str, Whole]:
        found: dict[str, Whole] = {}
        for name, entries in self.described().items():
            for entry in (each for each in entries if each.sketch):
                found.setdefault(name, Whole()).add(Part(entry.region, entry.sketch))
        return found


class View:
    """One run at one step."""

    def __init__(self, side: Side, moment: Moment) -> None:
        self.side, self.moment, self.where = side, moment, side.trace.where
        self._wholes: dict[Field, dict[str, Whole]] = {}
        self.edits = {name: self._change(name, value) for name, value in self.values("before").items()}
        self.updates = {name: self._change(name, value) for name, value in self.values("after").items()}

    def _change(self, name: str, value: Sketch) -> Sketch:
        change = numbers.minus(value, self.side.latest.get(name, ZERO))
        self.side.latest[name] = value
        return change

    def wholes(self, what: Field) -> dict[str, Whole]:
        if what not in self._wholes:
            found = self._wholes[what] = {}
            for rank, step in self.moment.steps.items():
                for name, part in getattr(step, what).items():
                    if shared := self.side.name_of(rank, name):
                        found.setdefault(shared, Whole()).add(part)
        return self._wholes[what]

    def values(self, what: Field) -> dict[str, Sketch]:
        return {name: whole.value for name, whole in self.wholes(what).items()}

    def settings(self) -> dict[str, dict[int, Mapping[str, float]]]:
        """The optimizer's, by parameter and rank."""
        found: dict[str, dict[int, Mapping[str, float]]] = {}
        for rank, step in self.moment.steps.items():
            for name, settings in step.settings.items():
                if shared := self.side.name_of(rank, name):
                    found.setdefault(shared, {})[rank] = settings
        return found

    @property
    def rate(self) -> float:
        """The highest learning rate that the program set on its lowest rank."""
        step = self.moment.step
        rates = (each.get("lr", 0.0) for each in step.settings.values())
        return max(rates, default=0.0) if step.own_rate is None else step.own_rate


class Pairing:
    """With `by_links`, the baseline has said which of its tensors is which of ours. Otherwise the names are equal."""

    def __init__(self, ours: Trace, theirs: Trace, *, by_links: bool = True) -> None:
        self._by_links = by_links
        self._links: dict[tuple[int, str], str] = {}
        self._linked: set[str] = set()
        self._of_one_rank: set[str] = set()  # names that mean another tensor on each rank, in both runs
        self.ours, self.theirs = Side(ours, self._our_name), Side(theirs, self._their_name)
        self.unmatched: list[str] = []
        self.guessed: list[str] = []
        self.taken: set[str] = set()
        self.described: dict[str, list[Entry]] = {}  # in our run
        self.epsilons: dict[str, float] = {}
        self.peaks: dict[str, float] = {}  # of each gradient's length
        self.drifts: dict[str, float] = {}  # the distance of each weight after the latest step
        self.unsteady: set[str] = set()  # the parameters whose gradient has been mostly rounding

    def pairs(self, skipped: tuple[int, int] = (0, 0)) -> Iterator[Pair]:
        """The last is the first in which a run has no step. `skipped` steps of each run are left out at the start."""
        streams = (self.ours.trace.moments(), self.theirs.trace.moments())
        for side, stream, count in zip((self.ours, self.theirs), streams, skipped, strict=True):
            for moment in itertools.islice(stream, count):
                self._absorb(side, moment)
        for ours, theirs in zip(*streams, strict=False):
            if self._absorb(self.ours, ours) | self._absorb(self.theirs, theirs):
                self._describe()
            yield Pair(self, View(self.ours, ours), View(self.theirs, theirs))
            if not (ours.steps and theirs.steps):
                return

    def resumed_after(self) -> tuple[int, int] | None:
        """How many steps one run has made when it reaches the weights with which the other begins."""
        first = next(self.pairs())
        for place, (straight, resumed) in enumerate(((self.ours, first.theirs), (self.theirs, first.ours))):
            wanted = resumed.values("before")
            for moment in straight.trace.moments():
                reached = View(straight, moment).values("after")
                if reached and numbers.overall(reached, {name: wanted.get(name, ZERO) for name in reached}) < SINGLE:
                    return (0, moment.number) if place else (moment.number, 0)
        return None

    def _absorb(self, side: Side, moment: Moment) -> bool:
        """Whether training begins, or begins again, at this moment."""
        for rank, turn in moment.turns.items():
            if turn.start:
                side.entries |= {(rank, each.name): each for each in turn.start.entries}
                side.is_seeded |= turn.start.is_seeded
            if turn.links and side is self.theirs:
                self._links |= turn.links.names
                self._linked |= set(turn.links.names.values())
                self.unmatched += turn.links.unmatched
                self.guessed += turn.links.guessed
                self.taken |= turn.links.taken
        return any(turn.start for turn in moment.turns.values())

    def _describe(self) -> None:
        if self.ours.trace.ranks == self.theirs.trace.ranks and not self.described:
            self._of_one_rank = {name for name, whole in self.theirs.at_start().items() if whole.spread}
        self.described = self.ours.described()
        theirs = self.theirs.described()
        for name, entries in self.described.items():
            self.epsilons[name] = max(_EPSILONS.get(each.dtype, SINGLE) for each in (*entries, *theirs.get(name, ())))
        trained = (key for key, each in self.ours.entries.items() if each.role == "trained")
        self.unmatched += [name for rank, name in trained if not self._our_name(rank, name)]

    def _our_name(self, rank: int, name: str) -> str | None:
        shared = self._links.get((rank, name)) if self._by_links else name
        return shared and self._their_name(rank, shared)

    def _their_name(self, rank: int, name: str) -> str | None:
        if self._by_links and name not in self._linked:
            return None
        return f"{name} of rank {rank}" if name in self._of_one_rank else name

    def is_trained(self, name: str) -> bool:
        return any(each.role == "trained" for each in self.described.get(name, ()))


class Pair:
    """Both runs at one step. `gaps` has each tensor's relative difference in each quantity."""

    def __init__(self, pairing: Pairing, ours: View, theirs: View) -> None:
        self.pairing, self.ours, self.theirs = pairing, ours, theirs
        self.number = ours.moment.number
        self.is_first = not pairing.drifts
        steps = [*ours.moment.steps.values(), *theirs.moment.steps.values()]
        self.has_steps = bool(ours.moment.steps and theirs.moment.steps)
        self.rounding = max([SINGLE, *(step.rounding for step in steps)])
        self.is_adaptive = any(step.is_adaptive for step in steps)
        self.gaps = self._measure() if self.has_steps else {}

    def size(self, quantity: Quantity) -> float:
        return max(self.gaps[quantity].values(), default=0.0)

    def loads(self, of: str | None = None) -> list[Clue]:
        """The calls with which a run has resumed just before this step, all or those `of` a module or an optimizer."""
        is_resumed = self.number > 1 or self.theirs.moment.number > 1
        clues = (clue for view in (self.ours, self.theirs) for clue in view.moment.clues("loaded") if is_resumed)
        return [clue for clue in clues if of in (None, clue.value)]

    def overall(self, what: Field) -> float:
        return numbers.overall(self.ours.values(what), self.theirs.values(what))

    @functools.cached_property
    def drift(self) -> float:
        return self.overall("after")

    def gradient_gaps(self, ours: Sketches, theirs: Sketches) -> dict[str, float]:
        least = {name: FADING * peak for name, peak in self.pairing.peaks.items()}
        return numbers.gaps(ours, theirs, _FLOOR * (1 if self.rounding == SINGLE else 3), least)

    def spreads(self, what: Field) -> dict[str, float]:
        """How much further apart the ranks' copies are in one run than in the other, relative to their length."""
        theirs = self.theirs.wholes(what)
        return {
            name: numbers.relative(abs(whole.spread - theirs[name].spread), numbers.length(theirs[name].value))
            for name, whole in self.ours.wholes(what).items()
            if name in theirs and (whole.spread or theirs[name].spread)
        }

    def _measure(self) -> dict[Quantity, dict[str, float]]:
        pairing = self.pairing
        ours, theirs = self.ours.values("gradients"), self.theirs.values("gradients")
        found: dict[Quantity, dict[str, float]] = {"gradient": self.gradient_gaps(ours, theirs)}
        pairing.unsteady |= {name for name, gap in numbers.gaps(ours, theirs, 0).items() if gap > _MOSTLY_ROUNDING}
        for name, gradient in theirs.items():
            if math.isfinite(length := numbers.length(gradient)):
                pairing.peaks[name] = max(pairing.peaks.get(name, 0.0), length)
        # Adam and its like make a full step of a gradient that is only rounding, so they are judged as a whole.
        floor = 1.0 if self.is_adaptive else _FLOOR
        edited = [name for name in self.ours.edits if name in self.theirs.edits]
        found["edit"] = self._change_gaps("edits", list(filter(pairing.is_trained, edited)), 0, pairing.drifts)
        found["state"] = {}
        for is_model in (False, True):
            roles = {"other"} if is_model else {"buffer", "frozen"}
            names = [name for name in edited if name not in found["edit"] and self._role(name) in roles]
            found["state"] |= self._change_gaps("edits", names, floor if is_model and not self.is_first else 0, {})
        updated = [name for name in self.ours.updates if not (self.is_adaptive and name in pairing.unsteady)]
        found["update"] = self._change_gaps(
            "updates", [each for each in updated if each in self.theirs.updates], floor, {}
        )
        for name, whole in self.ours.wholes("after").items():
            pairing.drifts[name] = numbers.distance(whole.value, pairing.theirs.latest.get(name, whole.value))
        return found

    def _role(self, name: str) -> str:
        return next((each.role for each in self.pairing.described.get(name, ())), "")

    def _change_gaps(
        self, what: Literal["edits", "updates"], names: list[str], floor: float, drifts: Mapping[str, float]
    ) -> dict[str, float]:
        ours, theirs = ({name: getattr(view, what)[name] for name in names} for view in (self.ours, self.theirs))
        slack = {}
        for name in names:
            rounding = self.pairing.epsilons.get(name, SINGLE) * numbers.length(self.pairing.theirs.latest[name])
            # An edit such as weight decay can carry over the distance that the weights had before.
            slack[name] = STORING * rounding + 2 * drifts.get(name, 0.0)
        return numbers.gaps(ours, theirs, floor, slack=slack)
