"""Differences in the learning rate and the optimizer's other settings."""

from __future__ import annotations

import ast
import math

from drygpu.diagnose.compare import code, numbers
from drygpu.diagnose.compare.pairs import Pair
from drygpu.diagnose.compare.verdict import Cause, differs
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, overwritten
from drygpu.findings import Finding
from drygpu.protocol.site import Site

_EQUAL = 1e-5  # settings are computed in float32 at worst, so a smaller relative difference is rounding
_RUN_OUT = 1e-3  # of the highest rate; below this a schedule has in effect reached zero
_ONE_METRIC = "All-reduce the metric first, so that every rank decides on that of the whole data set."
_SAME_SCHEDULE = "Step the scheduler equally often on every rank, and size it in the steps that it really makes."


class Settings:
    """Where the baseline has a larger batch than the program asked for, it has taken our learning rates as well."""

    def __init__(self, flow: Flow, enlargement: float) -> None:
        self._flow, self._enlargement = flow, enlargement
        self._peak = self._previous = self._their_previous = 0.0
        self._has_fallen = False
        self._suspect: Finding | None = None  # a rate of zero, which is right for the last step
        self.note: str | None = None

    def check(self, pair: Pair) -> Finding | None:
        ours, theirs = pair.ours.settings(), pair.theirs.settings()
        for name, by_rank in ours.items():
            wanted = next(iter(theirs.get(name, {}).values()), {})
            for key in wanted:
                values = {rank: settings[key] for rank, settings in by_rank.items() if key in settings}
                if not all(numbers.is_near(value, wanted[key], _EQUAL) for value in values.values()):
                    everyone = [(rank, each) for other in ours.values() for rank, each in other.items()]
                    is_all = all(each.get(key) == values[rank] for rank, each in everyone if rank in values)
                    return self._finding(pair, key, None if is_all else name, values, wanted[key])
        return self._check_own_rate(pair) if pair.theirs.moment.step.own_rate is not None else None

    def _check_own_rate(self, pair: Pair) -> Finding | None:
        """A rate or a schedule that is suited to the batch is by design. One that ends before the training is not."""
        ours, theirs = pair.ours.rate, pair.theirs.rate
        is_first, self._peak = not self._peak, max(self._peak, ours)
        turns_round = self._has_fallen and ours > self._previous and theirs < self._their_previous
        self._has_fallen = ours < self._previous or (self._has_fallen and ours == self._previous)
        self._previous, self._their_previous = ours, theirs
        if numbers.is_near(ours, theirs, _EQUAL):
            return None
        finding = self._finding(pair, "lr", None, {0: ours}, theirs)
        has_run_out = ours < _RUN_OUT * self._peak < theirs
        if has_run_out and self._suspect:
            return self._suspect
        self._suspect = finding if has_run_out else None
        is_plateau = any(each.value == "ReduceLROnPlateau" for each in pair.ours.moment.clues("scheduler"))
        is_too_high = is_first and ours > theirs * self._enlargement * (1 + _EQUAL) and pair.is_first
        if turns_round or is_too_high or (is_plateau and not self.note and not is_first):
            return finding
        rule = {self._enlargement: "in proportion to", math.sqrt(self._enlargement): "with the square root of"}
        grows = next((words for factor, words in rule.items() if numbers.is_near(ours, theirs * factor, _EQUAL)), None)
        self.note = self.note or (
            f"From step {pair.number} the program sets another learning rate {pair.ours.where} ({ours:.4g}) than "
            f"{pair.theirs.where} ({theirs:.4g}){f': it grows {grows} the batch' if grows else ''}. "
            "That may be meant for the larger batch, so both runs used the first."
        )
        return None

    def _finding(self, pair: Pair, key: str, name: str | None, values: dict[int, float], wanted: float) -> Finding:
        subject = ("the learning rate" if key == "lr" else f"the optimizer's `{key}`") + (
            f" of `{name}`" if name else ""
        )
        is_split = len(set(values.values())) > 1
        by_value = {value: rank for rank, value in reversed(values.items())}
        shown = " and ".join(f"{values[rank]:.4g} on rank {rank}" for rank in sorted(by_value.values()))
        ours = shown if is_split else f"{next(iter(by_value)):.4g} {pair.ours.where}"
        how = f"At step {pair.number} {subject} is {ours}, but {wanted:.4g} {pair.theirs.where}."
        return differs(how, self._cause(pair))

    def _cause(self, pair: Pair) -> Cause:
        ours, theirs = (view.moment.clues_by_rank("scheduler") for view in (pair.ours, pair.theirs))
        clues = [clue for listed in (*ours.values(), *theirs.values()) for clue in listed]
        lines = [clue.line for clue in clues]
        counts, wanted = sorted({len(each) for each in ours.values()}), max(map(len, theirs.values()))
        if loads := pair.loads():
            why = "The resumed run does not go on where the schedule had stopped."
            fix = "Save and load the state of the scheduler and the optimizer too, after both are built."
            return Cause.at([loads[-1].line], why, fix)
        if any(clue.value == "ReduceLROnPlateau" for clue in clues) and counts == [wanted]:
            found = Cause.among(lines, "The scheduler decides on each rank's own metric.", _ONE_METRIC)
        elif len(counts) > 1:
            found = Cause.among(lines, "Not every rank steps the scheduler.", _SAME_SCHEDULE)
        elif counts != [wanted]:
            why = f"Between two steps the scheduler advances by {counts[0]} here, and by {wanted} there."
            found = Cause.among(lines, why, _SAME_SCHEDULE)
        else:
            found = self._from_world(pair, lines)
        return found or Cause("", None, "Give the optimizer the same settings for the same global batch.")

    def _from_world(self, pair: Pair, stepped: list[Site | None]) -> Cause | None:
        """The line that brings the number of GPUs, or the length of a rank's share, into the rate or its schedule."""
        flow, built = self._flow, pair.ours.moment.step.built
        nodes = [node for node in flow.sources.nodes("lr") if isinstance(node, ast.Assign | ast.AugAssign)]
        by_hand = [each for each in nodes if "['lr']" in syntax.text(overwritten(each) or ast.Pass())]
        starts = [*dict.fromkeys(stepped), *map(code.line_of, by_hand), built]
        scalings = code.scalings_by_world([*by_hand, *(node for line in starts for node in code.behind(flow, line))])
        schedulers = [
            each for line in dict.fromkeys(stepped) for each in code.behind(flow, line) if syntax.called(each)
        ]
        made = [each for each in schedulers if syntax.called(each) != "step"][:1]
        why = "The global batch is the same, but this depends on the number of GPUs."
        fix = "Derive the rate and the length of its schedule from the global batch."
        return Cause.among(scalings or by_hand or made or [built], why, fix)
