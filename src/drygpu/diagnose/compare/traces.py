"""Reads a run's traces one step at a time, so that the memory does not grow with their length."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from drygpu.protocol import training
from drygpu.protocol.site import Site
from drygpu.protocol.training import Clue, Combined, Evaluated, Happening, Links, Read, Start, Step

Remark = TypeVar("Remark")


@dataclass
class Evaluation:
    """All the batches that one rank has evaluated between two steps."""

    histogram: Sequence[int]
    dealer: Site | None
    count: int = 0
    is_combined: bool = False  # a collective has followed its beginning


@dataclass
class Turn:
    """One rank's step, with what came before it. After the last step there is a turn without one."""

    start: Start | None = None
    links: Links | None = None
    reads: dict[Site, list[Read]] = field(default_factory=lambda: collections.defaultdict(list))
    combined: list[Site] = field(default_factory=list)
    combined_before: dict[Site, int] = field(default_factory=dict)  # how many of those, for each line's last read
    evaluation: Evaluation | None = None
    step: Step | None = None

    def add(self, event: object) -> None:
        if isinstance(event, Start):
            self.start = event
        elif isinstance(event, Links):
            self.links = event
        elif isinstance(event, Read):
            self.reads[event.line].append(event)
            self.combined_before[event.line] = len(self.combined)
        elif isinstance(event, Combined):
            self.combined.append(event.line)
            if self.evaluation:
                self.evaluation.is_combined = True
        elif isinstance(event, Evaluated):
            self.evaluation = known = self.evaluation or Evaluation([0] * training.WIDTH, None)
            known.histogram = list(map(operator.add, known.histogram, event.samples.histogram))
            known.count += len(event.samples.rows)
            known.dealer = event.samples.dealer


@dataclass
class Moment:
    """The turns of all ranks at one step."""

    number: int
    turns: dict[int, Turn]

    @functools.cached_property
    def steps(self) -> dict[int, Step]:
        return {rank: turn.step for rank, turn in self.turns.items() if turn.step}

    @property
    def step(self) -> Step:
        """That of the lowest rank."""
        return next(iter(self.steps.values()))

    def clues(self, what: Happening) -> list[Clue]:
        return [clue for listed in self.clues_by_rank(what).values() for clue in listed]

    def clues_by_rank(self, what: Happening) -> dict[int, list[Clue]]:
        return {rank: [clue for clue in step.clues if clue.what == what] for rank, step in self.steps.items()}


class Trace:
    """What one run has written down. `where` names the run in a sentence, as in "on 2 GPUs"."""

    def __init__(self, folder: str, where: str = "") -> None:
        self.where = where
        self._paths = training.paths_of(folder, "trace")
        self._remarks = training.paths_of(folder, "remarks")

    @property
    def ranks(self) -> list[int]:
        return list(self._paths)

    def remarks(self, kind: type[Remark]) -> Iterator[Remark]:
        return (each for path in self._remarks.values() for each in training.events(path) if type(each) is kind)

    def moments(self) -> Iterator[Moment]:
        rows = itertools.zip_longest(*map(_turns, self._paths.values()))
        for number, row in enumerate(rows, 1):
            yield Moment(number, {rank: turn for rank, turn in zip(self._paths, row, strict=True) if turn})
        if not self._paths:
            yield Moment(1, {})


def _turns(path: str) -> Iterator[Turn]:
    """Optimizers that step on the same gradients make one step together."""
    done, turn = Turn(), Turn()
    for event in training.events(path):
        if not isinstance(event, Step):
            turn.add(event)
        elif done.step and event.continues:
            done.step = _joined(done.step, event)
        else:
            if done.step:
                yield done
            turn.step = event
            done, turn = turn, Turn()
    if done.step:
        yield done
    yield turn


def _joined(first: Step, second: Step) -> Step:
    return first._replace(
        is_adaptive=first.is_adaptive or second.is_adaptive,
        clipped=first.clipped or second.clipped,
        unclipped={**first.unclipped, **second.unclipped},
        gradients={**first.gradients, **second.gradients},
        settings={**first.settings, **second.settings},
        after={**first.after, **second.after},
        clues=first.clues + second.clues,
    )
