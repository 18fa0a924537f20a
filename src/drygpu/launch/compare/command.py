"""The options of `drygpu compare`, and its exit status."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from drygpu import config
from drygpu.findings import NOT_CHECKED, Report
from drygpu.launch import options as run_options
from drygpu.launch import program
from drygpu.launch.command import Files, or_refusal, tell
from drygpu.launch.options import parse
from drygpu.protocol import status
from drygpu.protocol.training import Plan
from drygpu.settings import Settings, SetupError
from drygpu.wording import counted

__all__ = ["add_arguments", "main", "parse"]

_PLACEHOLDER = "{gpus}"
_SHARED = ("--gpus", "--gpu-model", "--memory", "--with", "--batches", "--steps", "--report", "--timeout")
_EPILOG = """\
PROGRAM runs on N GPUs and then on one, with {gpus} replaced by their number. With --vs, both commands get N.

examples:
  drygpu compare torchrun --nproc-per-node {gpus} train.py
  drygpu compare --gpus 4 --steps 10 torchrun --nproc-per-node {gpus} train.py
  drygpu compare --vs 'train.py --batch 32' train.py --batch 8 --accumulate 4

exit status:
  0    the runs train the same model
  1    they differ, or a run has a finding
  124  a run reached --timeout
  125  the runs cannot be compared"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drygpu compare [OPTIONS] [--] PROGRAM [ARGS...]"
    parser.epilog = _EPILOG
    parser.add_argument("--vs", metavar="COMMAND", help="compare with this command, and not with one GPU")
    of_run = argparse.ArgumentParser(add_help=False)
    run_options.add_arguments(of_run)
    parser.set_defaults(**vars(of_run.parse_args([])))
    for action in (each for each in of_run._actions if each.option_strings[0] in _SHARED):
        action.help = "GPUs, 1 to 64 (default: 2)" if action.dest == "gpus" else action.help
        parser._add_action(action)


def main(options: argparse.Namespace) -> int:
    return or_refusal(_compare, options)


def _compare(options: argparse.Namespace) -> int:
    from drygpu.diagnose.compare.verdict import Terms
    from drygpu.launch.cleanup import Cleanup
    from drygpu.launch.compare.comparison import Comparison, Contestant
    from drygpu.launch.compare.outputs import Outputs, Shelf
    from drygpu.launch.run import run

    files = Files(options)
    wanted, shelf = config.load(Path.cwd()), Shelf()

    def run_once(command: list[str], shape: Settings, folder: str, plan: Plan, purpose: str) -> Report:
        gpus = counted(shape.gpus, "GPU")
        tell(f"run {shelf.runs + 1}, on {gpus}{f' {purpose}' if purpose else ''}: {shlex.join(command)}")
        limit = shape.batches and shape.batches * (plan.factor if plan.batches == "in turn" else 1)
        shape = dataclasses.replace(shape, trace=folder, batches=limit)
        result = run(command, shape, wanted, tell=tell, timeout=options.timeout, keeper=lambda: Outputs(shelf, folder))
        if result.status in (-signal.SIGINT, 128 + signal.SIGINT):
            raise KeyboardInterrupt
        return result.report

    ours, theirs = (Contestant(where, functools.partial(run_once, *job)) for where, job in _jobs(options).items())
    terms = Terms(options.vs is not None, bool(options.batches), bool(options.steps))
    files.clear()
    try:
        scratch = tempfile.TemporaryDirectory(prefix="drygpu-traces-")
    except OSError as error:
        raise SetupError(f"cannot set up a temporary folder: {error}. Point TMPDIR at one with room.") from error
    with scratch:
        folder = str(Path(scratch.name).resolve())
        cleanup = Cleanup(folder)
        try:
            report, summary = Comparison(ours, theirs, terms, wanted, folder).make()
        finally:
            cleanup.dismiss()
    report = dataclasses.replace(report, notes=(*report.notes, *shelf.notes()))
    saved = files.deliver(report, summary=False)
    tell(_verdict_line(report, summary, ours.where, theirs.where))
    return _exit_status(report) or (0 if saved else status.CANNOT_WORK)


def _jobs(options: argparse.Namespace) -> dict[str, tuple[list[str], Settings]]:
    """The command and the machine of each run, by the words that name it."""
    if sys.platform != "linux":
        raise SetupError("compare needs Linux, where drygpu can keep the files that a run overwrites.")
    if not options.program:
        raise status.Refusal("name the program, as in `drygpu compare torchrun --nproc-per-node {gpus} train.py`.")
    gpus = Settings().gpus if options.gpus is None else options.gpus
    if gpus < (2 if options.vs is None else 1):
        raise status.Refusal(f"--gpus {gpus} leaves nothing to compare. Give 2 or more, or 1 or more with --vs.")
    if options.vs is None:
        return {f"on {gpus} GPUs": _job(options, options.program, gpus), "on 1 GPU": _job(options, options.program, 1)}
    try:
        other = shlex.split(options.vs)
    except ValueError as error:
        raise status.Refusal(f"--vs {options.vs!r} cannot be split into words: {error}.") from error
    if not other:
        raise status.Refusal("--vs needs a command, as in `--vs 'train.py --batch 32'`.")
    return {"in the program": _job(options, options.program, gpus), "in the --vs command": _job(options, other, gpus)}


def _job(options: argparse.Namespace, words: Sequence[str], gpus: int) -> tuple[list[str], Settings]:
    given = [word.replace(_PLACEHOLDER, str(gpus)) for word in words]
    shape = run_options.settings(argparse.Namespace(**{**vars(options), "program": given, "gpus": gpus}))
    return program.resolve(given), shape


def _verdict_line(report: Report, summary: str, ours: str, theirs: str) -> str:
    from drygpu.diagnose.compare.verdict import KIND

    if any(each.kind == KIND for each in report.findings) or (report.outcome == "failed" and report.hidden):
        return f"different: training {ours} is not that {theirs}"
    if report.outcome != "passed":
        return "not compared: " + ("a run has failed" if report.outcome in ("failed", "hung") else "see above")
    warnings = f", with {counted(len(report.findings), 'warning')}" if report.findings else ""
    return f"same {ours} as {theirs}{warnings}: {summary}"


def _exit_status(report: Report) -> int:
    if report.outcome == "timed-out":
        return status.STOPPED
    has_finding = any(each.kind != NOT_CHECKED and each.severity != "unsupported" for each in report.findings)
    if has_finding or report.outcome in ("failed", "hung"):
        return status.FAILED
    return 0 if report.outcome == "passed" else status.CANNOT_WORK
