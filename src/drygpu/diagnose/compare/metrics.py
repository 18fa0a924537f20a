"""Compares the numbers that the program reads, where they are meant to describe the whole job.

A rank's own loss rightly differs from that of the whole batch, so a number counts only if a collective has made it,
or if it is the result of an evaluation.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Sequence

from drygpu.diagnose.compare import code, numbers, samples
from drygpu.diagnose.compare.pairs import FADING, Pair, View
from drygpu.diagnose.compare.verdict import Cause, Problem, Terms, differs
from drygpu.diagnose.reporting import others
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.site import Site
from drygpu.protocol.training import PRINTED, Read

_OF_THE_MACHINE = re.compile(r"^(time|perf_counter|monotonic|elapsed_time|now|\w*memory\w*|mem_get_info|getpid)$")
_SHOWS = {"print", "info", "log", "debug", "warning", "add_scalar", "write", "log_metric"}
_WHOLE = "All-reduce the sum and the count over all the samples, and divide once."


def sizes(pair: Pair) -> dict[Site, float]:
    """How far apart each line's numbers are on the lowest rank that reads them."""
    ours, theirs = _reads(pair.ours), _reads(pair.theirs)
    found = {}
    for line in ours.keys() & theirs.keys():
        one, other = (_values(next(iter(each[line].values()))) for each in (ours, theirs))
        if one and len(one) == len(other):
            found[line] = max(map(_gap, one, other))
    return found


def _reads(view: View) -> dict[Site, dict[int, list[Read]]]:
    found: dict[Site, dict[int, list[Read]]] = {}
    for rank, turn in view.moment.turns.items():
        for line, reads in turn.reads.items():
            found.setdefault(line, {})[rank] = reads
    return found


def _values(reads: Sequence[Read]) -> tuple[float, ...]:
    return () if any(each.values is None for each in reads) else tuple(v for each in reads for v in each.values or ())


def _gap(one: float, other: float) -> float:
    if one == other or (math.isnan(one) and math.isnan(other)):
        return 0.0
    return numbers.relative(abs(one - other), max(abs(one), abs(other))) if math.isfinite(one - other) else math.inf


class Metrics:
    def __init__(self, flow: Flow, terms: Terms) -> None:
        self._flow, self._terms = flow, terms
        self.agreed: set[Site] = set()
        self.problem: Problem | None = None
        self.note: str | None = None
        self._peaks: dict[Site, float] = {}
        self._behind = functools.cache(functools.partial(code.behind, flow))

    def see(self, pair: Pair, allowed: dict[Site, float]) -> None:
        """`allowed` is the tolerance of each line that `sizes` lists."""
        ours, theirs = _reads(pair.ours), _reads(pair.theirs)
        for line in (each for each in ours if each in allowed and not self.problem):
            by_rank, wanted = ours[line], _values(next(iter(theirs[line].values())))
            first = next(iter(by_rank.values()))
            got, tolerance = _values(first), allowed[line]
            # A number that has fallen near zero keeps the rounding of its larger terms, as a gradient does.
            peak = self._peaks[line] = max(self._peaks.get(line, 0.0), min(map(abs, wanted)))
            apart = [pair for pair in zip(got, wanted, strict=True) if _gap(*pair) > tolerance]
            apart = [(one, other) for one, other in apart if not abs(one - other) <= tolerance * peak * FADING]
            if not apart:
                self.agreed.add(line.whole_line)
            elif found := self._explain(pair, line, by_rank, apart, tolerance):
                (one, other), cause = found
                when = f"After step {pair.number - 1}" if pair.number > 1 else "Before any step"
                how = f"{when} the program reads {one:.6g} {pair.ours.where}, but {other:.6g} {pair.theirs.where}."
                read = line.location("the number is read here")
                cause = cause._replace(related=(*cause.related, *others([cause.line, *cause.related], read)))
                is_doubtful = cause.line is None or not cause.why
                self.problem = Problem(differs(how, cause), "nudged" if is_doubtful else None, pair.rounding)

    def _explain(
        self, pair: Pair, line: Site, by_rank: dict[int, list[Read]], apart: list[tuple[float, float]], tolerance: float
    ) -> tuple[tuple[float, float], Cause] | None:
        """None if these numbers may rightly differ."""
        rank, reads = next(iter(by_rank.items()))
        turn, ranks = pair.ours.moment.turns[rank], len(pair.ours.moment.turns)
        ours, theirs = (
            [each.evaluation for each in view.moment.turns.values() if each.evaluation]
            for view in (pair.ours, pair.theirs)
        )
        is_whole = samples.are_alike([each.histogram for each in ours], [each.histogram for each in theirs])
        our_count, their_count = (
            sum({tuple(each.histogram): each.count for each in side}.values()) for side in (ours, theirs)
        )
        if (self._terms.cuts_batches and not is_whole) or self._is_of_the_machine(line):
            return None
        evaluation = turn.evaluation if reads[0].follows_evaluation else None
        if evaluation and not evaluation.is_combined and len(pair.theirs.moment.turns) < ranks:
            is_share = not samples.are_alike([evaluation.histogram], [each.histogram for each in theirs])
            if is_share and len(reads) == 1 and not any("gloo" in text for text in self._flow.sources.texts.values()):
                why = f"It comes from the {evaluation.count} samples of rank {rank} alone, out of {their_count}."
                return apart[0], Cause.at([line], why, _WHOLE)
        earlier = turn.combined[: turn.combined_before[line]]
        feeding = [each for each in earlier if code.feeds(self._flow, each, self._behind(line))]
        if len(by_rank) > 1:
            is_shared = len({_values(each) for each in by_rank.values()}) == 1
        else:
            is_shared = reads[0].is_reduced or not code.bypasses(self._flow, line, feeding)
        is_same_split = ranks == len(pair.theirs.moment.turns) and bool(evaluation) and line.column != PRINTED
        if not (is_same_split or (is_shared and (feeding or reads[0].is_reduced))):
            return None
        # The program may go on to divide a sum by the number of ranks, or one sum by another.
        factors = (ranks / len(pair.theirs.moment.turns), len(pair.theirs.moment.turns) / ranks)
        unscaled = [(one, other) for one, other in apart if all(_gap(one, other * by) > tolerance for by in factors)]
        if not unscaled and not self._is_shown_as_is(line):
            return None
        if not unscaled:
            one, other = apart[0]
            why = f"That is {numbers.times(one / other, tolerance)} it."
            fix = "Average a mean over the ranks, and sum a count."
            return apart[0], Cause.at(feeding, why, fix)
        if ours and theirs and our_count != their_count:
            why = f"The ranks evaluate {our_count} samples together, and the data set has {their_count}."
            fix = "Give each sample to exactly one rank, as `sampler=range(rank, len(dataset), world_size)` does."
            return unscaled[0], Cause.at([ours[0].dealer], why, fix)
        if not is_whole:
            self.note = "An evaluation saw other inputs in each run, as random ones would be, so it was not compared."
            return None
        if len({each.count for each in ours}) > 1 and len(reads) == 1:
            why = f"The ranks' shares have {' and '.join(str(each.count) for each in ours[:8])} samples."
            return unscaled[0], Cause.at(feeding[:1], why, _WHOLE)
        return unscaled[0], Cause.at(feeding, "", _WHOLE)

    def _is_of_the_machine(self, line: Site) -> bool:
        return any(_OF_THE_MACHINE.match(syntax.called(each)) for each in self._behind(line))

    def _is_shown_as_is(self, line: Site) -> bool:
        if line.column == PRINTED:
            return True
        nodes = syntax.header(self._flow.sources.at(line))
        is_shown = any(syntax.called(each) in _SHOWS for each in nodes)
        return is_shown and not any(isinstance(each, ast.BinOp) for each in nodes)
