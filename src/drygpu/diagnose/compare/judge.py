"""Finds the first step and quantity in which a run differs from its baseline by more than rounding."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from drygpu.diagnose import faults
from drygpu.diagnose.compare import gradients, metrics, numbers, samples, weights
from drygpu.diagnose.compare.pairs import STORING, Field, Pair, Pairing, Quantity
from drygpu.diagnose.compare.settings import Settings
from drygpu.diagnose.compare.tolerance import BLIND, Noise, Tolerance
from drygpu.diagnose.compare.traces import Trace
from drygpu.diagnose.compare.verdict import KIND, Cause, Problem, Retry, Terms, differs, unlike
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol.site import CallStack
from drygpu.protocol.training import Changed, Differentiated, Texts
from drygpu.wording import counted

_ROWS_AROUND = 3  # in the table, before and after the step that differs


class Verdict(NamedTuple):
    """`summary` says what agreed, if nothing differed. For `retry` and `amount`, see `Problem`."""

    findings: list[Finding]
    notes: list[str]
    summary: str
    retry: Retry | None = None
    amount: float = 0.0


def judge(ours: Trace, theirs: Trace, terms: Terms, noise: Noise | None = None) -> Verdict:
    return _Judge(ours, theirs, terms, noise).verdict()


class _Judge:
    def __init__(self, ours: Trace, theirs: Trace, terms: Terms, noise: Noise | None) -> None:
        self._ours, self._theirs, self._terms = ours, theirs, terms
        texts = {
            file: text for trace in (theirs, ours) for each in trace.remarks(Texts) for file, text in each.files.items()
        }
        self._flow = Flow(Sources(texts))
        self._changes = list(dict.fromkeys([*ours.remarks(Changed), *theirs.remarks(Changed)]))
        sizes = (each.numbers[0] / each.numbers[1] for each in self._changes if each.what == "size")
        self._enlargement = max(sizes, default=1.0)
        self._tolerance, self._settings = Tolerance(noise), Settings(self._flow, self._enlargement)
        self._metrics = metrics.Metrics(self._flow, terms)
        self._notes: list[str] = []
        self._steps = 0  # how many agree
        self._blind_from: int | None = None  # the step from which rounding hides any other difference
        self._unlike_at_start: list[str] = []  # tensors that are not trained
        self._split_at_start: list[str] = []  # those of them on which the ranks disagree
        self._previous = CallStack()  # the latest step
        self._rounding = 0.0

    def verdict(self) -> Verdict:
        problem = self._first_problem()
        of_epochs = list(samples.of_epochs(self._ours, self._theirs, self._flow))
        if problem and of_epochs and problem.finding.kind != KIND:
            problem = None  # it only says that the samples differ
        problems = [each for each in (problem, self._metrics.problem) if each]
        findings = [*of_epochs, *(each.finding for each in problems)]
        notes = [*self._notes, *filter(None, [self._settings.note, self._metrics.note])]
        if doubted := next((each for each in problems if each.retry), None):
            return Verdict(findings, notes, self._summary(), doubted.retry, doubted.amount)
        if not findings and self._tolerance.has_crept:
            return Verdict(findings, notes, self._summary(), "nudged", self._rounding)
        return Verdict(findings, notes, self._summary())

    def _summary(self) -> str:
        counts = {"step": self._steps, "metric": len(self._metrics.agreed)}
        parts = [counted(count, noun) for noun, count in counts.items() if count]
        worst = self._tolerance.worst["gradient"]
        within = f"; the gradients are {f'within {worst:.0e} of each other' if worst else 'equal'}"
        return f"{' and '.join(parts)} compared{within if self._steps else ''}"

    def _first_problem(self) -> Problem | None:
        pairs = Pairing(self._ours, self._theirs).pairs()
        first = next(pairs)
        may_resume = self._terms.is_versus and first.has_steps and first.size("edit") and any(_loaded(first))
        if may_resume and (skipped := Pairing(self._ours, self._theirs).resumed_after()):
            self._notes.append(f"One run begins where the other is after {max(skipped)} steps, so those are left out.")
            pairs = Pairing(self._ours, self._theirs).pairs(skipped)
            first = next(pairs)
        rows: collections.deque[Pair] = collections.deque(maxlen=_ROWS_AROUND + 1)
        for pair in itertools.chain([first], pairs):
            self._tolerance.begin(pair)
            self._rounding = max(self._rounding, pair.rounding)
            if not pair.has_steps:
                return self._ending(pair)
            rows.append(pair)
            if problem := self._check(pair):
                later = (each for each in itertools.islice(pairs, _ROWS_AROUND) if each.has_steps)
                table = _table([*rows, *later], pair) if problem.finding.kind == KIND else None
                return problem._replace(finding=dataclasses.replace(problem.finding, detail=table))
            self._see_metrics(pair)
            self._steps, self._previous = self._steps + 1, pair.ours.moment.step.site
        return None

    def _see_metrics(self, pair: Pair) -> None:
        if self._blind_from is None:
            self._metrics.see(pair, {line: self._tolerance.of_metric(line, pair) for line in metrics.sizes(pair)})

    def _ending(self, pair: Pair) -> Problem | None:
        ours, theirs = pair.ours, pair.theirs
        if not (ours.moment.steps or theirs.moment.steps):
            self._see_metrics(pair)
            has_trained = bool(list(self._ours.remarks(Differentiated)))
            if self._steps or self._metrics.problem or (self._metrics.agreed and not has_trained):
                return None
            fix = (
                "Train for a step with an optimizer of `torch.optim`. A run that resumes may have had none left to do."
            )
            return Problem(unlike("no optimizer made a step.", fix))
        ended, other = (theirs, ours) if ours.moment.steps else (ours, theirs)
        how = f"Training ends after {ended.moment.number - 1} steps {ended.where}, but goes on {other.where}."
        if not self._steps:
            return Problem(
                unlike(f"no optimizer made a step {ended.where}.", "Give the program enough data for a step.")
            )
        if self._terms.cuts_batches or self._terms.cuts_steps or self._enlargement > 1:
            self._notes.append(f"{how} Only the common steps were compared.")
            return None
        fix = "Derive the number of steps, and any early stop, from values of the whole job."
        return Problem(differs(how, Cause("", None, fix)))

    def _check(self, pair: Pair) -> Problem | None:
        """In the order in which a step makes the quantities."""
        checks = (self._comparable, self._mode, self._edits, self._gradients, self._rates, self._updates, self._state)
        return next(filter(None, (check(pair) for check in checks)), None)

    def _comparable(self, pair: Pair) -> Problem | None:
        if names := list(dict.fromkeys(pair.pairing.unmatched)):
            fix = "Build the same model in both runs. With --vs, let the command that splits it come last."
            return Problem(unlike(f"only one of them has a parameter like {numbers.listed(names)}.", fix))
        if not pair.ours.wholes("after"):
            fix = "Use an optimizer that holds the model's parameters as dense tensors."
            return Problem(unlike("the values of the parameters cannot be read.", fix))
        if not any(math.isfinite(numbers.length(*view.values("after").values())) for view in (pair.ours, pair.theirs)):
            return Problem(unlike(f"the weights of both are inf or NaN after step {pair.number}.", "Mend that first."))
        ours, theirs = (
            set(map(len, view.moment.clues_by_rank("skipped").values())) for view in (pair.ours, pair.theirs)
        )
        line = next((each.line for view in (pair.ours, pair.theirs) for each in view.moment.clues("skipped")), None)
        if len(ours) > 1:
            how = f"Before step {pair.number} the gradient scaler skips a step on some ranks only."
            fix = "With sharded gradients, use ShardedGradScaler, which lets all ranks decide together."
            return Problem(differs(how, Cause.at([line], "", fix)))
        if ours != theirs:
            fix = f"Compare the steps before that with --steps {pair.number - 1}, or use bfloat16."
            return Problem(unlike(f"the gradient scaler skips step {pair.number} in only one of them.", fix, line))
        return None

    def _mode(self, pair: Pair) -> Problem | None:
        """Dropout and batch statistics are switched off, so a model in the wrong mode shows in no number."""
        ours, theirs = (view.moment.clues("evaluation mode") for view in (pair.ours, pair.theirs))
        if bool(ours) == bool(theirs) or not any(
            "norm" in each.what or each.what == "dropout" for each in self._changes
        ):
            return None
        view = pair.ours if ours else pair.theirs
        ranks = [rank for rank, clues in view.moment.clues_by_rank("evaluation mode").items() if clues]
        how = f"At step {pair.number} the model trains in evaluation mode, but only {view.where}."
        fix = "Call `model.train()` on every rank after the evaluation."
        return Problem(differs(how, Cause.at([each.line for each in ours or theirs], "", fix), ranks))

    def _beyond(self, pair: Pair, quantity: Quantity) -> list[str]:
        allowed = self._tolerance.of(quantity, pair)
        gaps = {name: gap for name, gap in pair.gaps[quantity].items() if name not in self._unlike_at_start}
        names = [name for name, gap in gaps.items() if gap > allowed and self._blind_from is None]
        if not names and self._blind_from is None and not (pair.is_first and quantity in ("edit", "state")):
            self._tolerance.passed(pair, quantity, max(gaps.values(), default=0.0))
        return names

    def _unshared(self, pair: Pair, what: Field) -> list[str]:
        """The trained tensors whose copies differ by rank. Copies are computed alike, so only storing may round."""
        spreads = pair.spreads(what)
        epsilons = pair.pairing.epsilons
        return [
            name for name, size in spreads.items() if pair.pairing.is_trained(name) and size > STORING * epsilons[name]
        ]

    def _doubted(self, pair: Pair, quantity: Quantity, finding: Finding) -> Problem:
        is_doubtful = self._tolerance.is_doubtful(pair.size(quantity), self._tolerance.of(quantity, pair))
        return Problem(finding, "nudged" if is_doubtful else None, pair.rounding)

    def _edits(self, pair: Pair) -> Problem | None:
        unshared, names = self._unshared(pair, "before"), self._beyond(pair, "edit")
        if pair.is_first:
            return self._start(pair, unshared, names)
        if not (unshared or names):
            return None
        finding = weights.edited(pair, unshared or names, self._flow, self._previous)
        return Problem(finding) if unshared or pair.loads() else self._doubted(pair, "edit", finding)

    def _start(self, pair: Pair, unshared: list[str], names: list[str]) -> Problem | None:
        self._note_start(pair)
        if unshared:
            return Problem(weights.at_start(pair, unshared, self._flow, is_split=True))
        if not names:
            return None
        loaded = _loaded(pair)
        if loaded == [False, True] or (self._terms.is_versus and any(loaded)):
            fix = "Let both begin without a checkpoint. To check a resume, put both of its parts in one command."
            return Problem(unlike("they begin from different checkpoints.", fix))
        return Problem(weights.at_start(pair, names, self._flow, is_split=False))

    def _note_start(self, pair: Pair) -> None:
        """An untrained tensor that differs from the start may be a rank's own. It matters if gradients differ."""
        pairing = pair.pairing
        ours, theirs = pairing.ours.at_start(), pairing.theirs.at_start()
        for name in (each for each in ours if each in theirs and not pairing.is_trained(each)):
            apart = numbers.overall({name: ours[name].value}, {name: theirs[name].value})
            if name not in pairing.taken and apart > self._tolerance.base:
                self._unlike_at_start.append(name)
        self._split_at_start = [name for name, whole in ours.items() if whole.spread and not pairing.is_trained(name)]

    def _gradients(self, pair: Pair) -> Problem | None:
        allowed = self._tolerance.of("gradient", pair)
        if allowed > BLIND and pair.is_first:
            reason = "a change in the last digits of the weights alters the first gradients as much as a bug would."
            return Problem(unlike(reason, "Compare in float32, and look for a draw or a threshold that flips."))
        if allowed > BLIND and self._blind_from is None:
            self._blind_from = pair.number
            self._notes.append(
                f"By step {pair.number} training had amplified rounding so far that it hides any other difference. "
                "From there on only the optimizer's settings and the agreement of the ranks were compared."
            )
        is_unshared = any(size > self._tolerance.base for size in pair.spreads("gradients").values())
        if is_unshared and self._is_combined_by_optimizer(pair):
            return None
        evidence = gradients.Evidence(self._flow, pair, pair.ours, pair.theirs, min(allowed, BLIND))
        # Clipping gives a gradient of any size the same norm.
        is_hidden = self._blind_from is None and evidence.stage == "unclipped" and evidence.ratio is not None
        if not (is_unshared or is_hidden or self._beyond(pair, "gradient")):
            return None
        own = [name for name in self._unlike_at_start if pair.pairing.described[name][0].role != "other"]
        if pair.is_first and own and evidence.ratio is None and not is_unshared:
            return Problem(weights.at_start(pair, own, self._flow, is_split=False))
        if problem := samples.explain(pair, self._terms, self._flow) or self._inputs(pair, evidence):
            return problem
        cause = None
        with faults.guard("explaining why the gradients differ"):
            cause = gradients.cause(evidence)
            if self._terms.is_versus and not (cause and cause.line):
                cause = gradients.cause(dataclasses.replace(evidence, ours=pair.theirs, theirs=pair.ours)) or cause
        finding = differs(f"At step {pair.number} {gradients.how(evidence)}", cause or gradients.unknown(evidence))
        is_certain = (
            is_unshared or evidence.ratio is not None or (pair.is_first and cause and gradients.is_measured(evidence))
        )
        return Problem(finding) if is_certain else self._doubted(pair, "gradient", finding)

    def _is_combined_by_optimizer(self, pair: Pair) -> bool:
        has_copies_apart = any(whole.spread for whole in pair.ours.wholes("after").values())
        return not has_copies_apart and pair.size("update") <= self._tolerance.of("update", pair)

    def _inputs(self, pair: Pair, evidence: gradients.Evidence) -> Problem | None:
        """What else than the samples and the weights goes into the gradients."""
        if evidence.unshared or evidence.ratio is not None or evidence.differing("unclipped") == []:
            return None
        draws = [clue.line for view in (pair.ours, pair.theirs) for clue in view.moment.clues("noise")]
        if draws and not (self._terms.is_versus and pair.number > 1):
            reason = "the loss depends on random numbers that each rank draws for itself."
            fix = "Draw them with `torch.rand` or `torch.randn` inside a module's `forward`, or in the data set."
            return Problem(unlike(reason, fix, draws[0]))
        if pair.pairing.guessed:
            reason = (
                f"the program splits {numbers.listed(pair.pairing.guessed)} itself, and the values do not show how."
            )
            return Problem(
                unlike(reason, "Initialise the whole tensor from one seed on every rank, and then take its share.")
            )
        if pair.is_first and self._unlike_at_start:
            return Problem(weights.at_start(pair, self._unlike_at_start, self._flow, is_split=False))
        if pair.is_first and (split := [name for name in self._split_at_start if name in pair.spreads("before")]):
            return Problem(weights.at_start(pair, split, self._flow, is_split=True))
        return self._state(pair)

    def _rates(self, pair: Pair) -> Problem | None:
        finding = self._settings.check(pair)
        return Problem(finding) if finding else None

    def _updates(self, pair: Pair) -> Problem | None:
        unshared, names = self._unshared(pair, "after"), self._beyond(pair, "update")
        if not (unshared or names):
            return None
        if problem := samples.explain(pair, self._terms, self._flow):
            return problem
        size = max(pair.size("update"), *(pair.spreads("after")[name] for name in unshared), 0.0)
        finding = weights.updated(pair, unshared or names, size)
        return Problem(finding) if unshared or pair.loads() else self._doubted(pair, "update", finding)

    def _state(self, pair: Pair) -> Problem | None:
        if names := self._beyond(pair, "state"):
            finding = weights.of_state(pair, names, self._flow)
            return Problem(finding) if pair.is_first else self._doubted(pair, "state", finding)
        return None


def _loaded(pair: Pair) -> list[bool]:
    """Whether our run, and whether the baseline, began from a checkpoint."""
    return [any(each.loaded for each in side.entries.values()) for side in (pair.pairing.ours, pair.pairing.theirs)]


def _table(pairs: list[Pair], first: Pair) -> str:
    """The relative difference of all the tensors together, by step."""

    def cells(pair: Pair) -> Iterator[str]:
        yield str(pair.number)
        yield from (f"{size:.1e}" if size else "0" for size in (pair.overall("gradients"), pair.drift))
        rates = dict.fromkeys(f"{view.rate:.4g}" for view in (pair.ours, pair.theirs))
        yield " against ".join(rates) + "  <- the first difference" * (pair is first)

    rows = [["step", "gradients", "weights", "learning rate"], *(list(cells(pair)) for pair in pairs)]
    return "\n".join(f"{step:>4}  {gradient:<9}  {weight:<7}  {rate}" for step, gradient, weight, rate in rows)
