"""This process's end of its rank's trace."""

from __future__ import annotations

from drygpu.protocol import records, training
from drygpu.protocol.site import Site
from drygpu.protocol.training import Clue, Happening, Plan

folder = ""
plan = Plan()
is_training = False  # a model has run since an optimizer was built
clues: list[Clue] = []  # since the last step
_MOST_CLUES = 1024  # in one step, so that a long loop without a step does not fill the memory


def begin(given: str) -> None:
    global folder, plan
    folder, plan = given, next(training.events(training.path_of(given, "plan")))


def rank() -> int:
    return records.rank() or 0


def write(event: object) -> None:
    with records.guard("recording the training"):
        training.append(training.path_of(folder, "trace", rank()), event)


def add_clue(what: Happening, line: Site | None, value: object = None) -> None:
    if len(clues) < _MOST_CLUES:
        clues.append(Clue(what, line, value))


def remark(event: object) -> None:
    """Write an event that belongs to no step, once."""
    if records.is_new("remark", type(event), event):
        with records.guard("recording the training"):
            training.append(training.path_of(folder, "remarks", rank()), event)
