"""Decides which runs a comparison needs, and makes one report of them."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from drygpu.config import Config
from drygpu.diagnose import faults, merged
from drygpu.diagnose.compare import changes
from drygpu.diagnose.compare.judge import Verdict, judge
from drygpu.diagnose.compare.tolerance import Noise, nudge_for
from drygpu.diagnose.compare.traces import Trace
from drygpu.diagnose.compare.verdict import KIND, Terms, unlike
from drygpu.findings import Finding, Outcome, Report, gravest_first
from drygpu.protocol import training
from drygpu.protocol.training import Plan
from drygpu.usercode import with_short_paths

_ONE_SEED = "The program seeds nothing, and its ranks made different data, so all ranks were given one seed."
_NUDGED = "The baseline was run again from slightly changed weights, to measure how far rounding can move it."


class Contestant(NamedTuple):
    """One of the two commands. `run` gets a folder for the trace, the plan that is in it, and a reason to show."""

    where: str  # as in "on 2 GPUs"
    run: Callable[[str, Plan, str], Report]


class _Ended(Exception):
    """A run did not get to its end, so there is nothing to judge."""


class Comparison:
    def __init__(self, ours: Contestant, theirs: Contestant, terms: Terms, wanted: Config, folder: str) -> None:
        self._ours, self._theirs, self._terms, self._wanted, self._folder = ours, theirs, terms, wanted, folder
        self._reports: dict[str, Report] = {}  # of each contestant's latest run
        self._notes: list[str] = []

    def make(self) -> tuple[Report, str]:
        """The report, and a summary of what agreed."""
        verdict = Verdict([], [], "")
        with faults.collected() as found:
            try:
                verdict = self._settle()
            except _Ended as ending:
                found += ending.args
        return self._report([*verdict.findings, *found], verdict.notes), verdict.summary

    def _settle(self) -> Verdict:
        first = self._run(self._ours, Plan())
        if not self._terms.is_versus and len(self._reports[self._ours.where].exercised.gpus) < 2:
            fix = "Write `{gpus}` where the command gives their number, as in `torchrun --nproc-per-node {gpus}`."
            raise _Ended(unlike("the program used only one of its GPUs.", fix))
        is_alone = len(Trace(first).ranks) < 2
        plan = Plan(first, "own" if self._terms.is_versus and is_alone else "merged")
        baseline = self._run(self._theirs, plan)
        noise: Noise | None = None
        tried: list[str] = []
        while True:
            ours, theirs = Trace(plan.follows or "", self._ours.where), Trace(baseline, self._theirs.where)
            verdict = Verdict([], [], "")
            with faults.guard("comparing the runs"):
                verdict = judge(ours, theirs, self._terms, noise)
            retry = verdict.retry
            # Each remedy is tried once, but for the nudge, which has two directions.
            if retry is None or tried.count(retry) == (2 if retry == "nudged" else 1):
                return verdict._replace(notes=[*changes.notes(ours, theirs), *self._notes, *verdict.notes])
            tried.append(retry)
            if retry == "nudged":  # in both directions, so that one of them crosses any threshold that is near
                nudge = nudge_for(verdict.amount) * (-1 if noise else 1)
                nudged = self._run(self._theirs, plan._replace(nudge=nudge), "to measure its rounding")
                noise = noise or Noise()
                with faults.guard("measuring the rounding"):
                    noise.add(Trace(nudged), theirs)
                self._notes.append(_NUDGED)
                continue
            if retry == "one seed":
                first = self._run(self._ours, Plan(one_seed=True), "with one seed for all ranks")
                plan = plan._replace(follows=first, one_seed=True)
                self._notes.append(_ONE_SEED)
            else:
                plan = plan._replace(batches=retry, factor=int(verdict.amount))
            baseline = self._run(self._theirs, plan, "with the same samples in each step")

    def _run(self, contestant: Contestant, plan: Plan, purpose: str = "") -> str:
        folder = tempfile.mkdtemp(dir=self._folder)
        training.append(training.path_of(folder, "plan"), plan)
        report = contestant.run(folder, plan, purpose)
        if not plan.nudge:
            self._reports[contestant.where] = report
        elif gaps := [each for each in report.findings if each.severity == "unsupported"]:
            raise _Ended(*gaps)
        if report.outcome == "passed" or (
            report.outcome == "unchecked" and os.path.exists(training.path_of(folder, "trace"))
        ):
            return folder
        if contestant is self._ours and any(each.severity == "error" for each in report.findings):
            raise _Ended
        reasons = "".join(f" {each.message}" for each in report.findings[:1])
        fix = "Mend that first. `drygpu run` shows it in full."
        if contestant is self._theirs and not self._terms.is_versus:
            fix = "Write `{gpus}` wherever the command gives their number. If the program needs several, use --vs."
        happened = "used no GPU" if report.outcome == "unchecked" else "did not run to its end"
        raise _Ended(unlike(f"the program {happened} {contestant.where}.{reasons}", fix))

    def _report(self, own: list[Finding], notes: list[str]) -> Report:
        """The baseline's findings count only under --vs. On one GPU they repeat the others, or are no real bugs."""
        reports = list(self._reports.values())
        of_runs = [*reports[0].findings]
        for report in reports[1:]:
            of_runs += [each for each in report.findings if self._terms.is_versus or each.severity == "unsupported"]
        shown = list(map(with_short_paths, self._wanted.keep(own)))
        findings = list(gravest_first([*shown, *merged(of_runs)]))
        explained = next((each for each in findings if each.cause), None)
        if explained and findings[0].kind == KIND and not findings[0].cause:
            findings.insert(0, findings.pop(findings.index(explained)))
        outcome: Outcome = reports[0].outcome
        if any(each.kind == KIND for each in own):
            outcome = "failed"
        elif any(report.outcome == "timed-out" for report in reports):
            outcome = "timed-out"
        elif outcome in ("passed", "failed") and (own or any(each.outcome != "passed" for each in reports)):
            is_explained = any(each.severity == "error" for each in findings)
            outcome = "failed" if is_explained else "unchecked"
        all_notes = dict.fromkeys([*notes, *(note for report in reports for note in report.notes)])
        hidden = reports[0].hidden + len(own) - len(shown)
        return dataclasses.replace(
            reports[0], outcome=outcome, findings=tuple(findings), notes=tuple(all_notes), hidden=hidden
        )
