"""`drygpu run`: its options, and the steps of a run in order."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from drygpu import config
from drygpu.findings import Report
from drygpu.launch import option_values, program
from drygpu.launch.report_file import ReportFile
from drygpu.protocol import records, status
from drygpu.report import json, terminal
from drygpu.settings import GPU_MODELS, Settings, SetupError

_SWITCHES = {"--strict", "--help", "-h"}
_EPILOG = """\
PROGRAM is a .py file, -m and a module, or any command. Every Python process below it gets the GPUs.

examples:
  drygpu run train.py --epochs 1
  drygpu run --gpus 4 torchrun --nproc-per-node 4 train.py
  drygpu run --nodes 2 torchrun --nproc-per-node 2 train.py
  drygpu run --gpu-model T4 --memory 2GiB -m package.train
  drygpu run --strict --timeout 600 --report report.json bash train.sh

exit status: the program's own, or
  1    the program passed, but --strict has a finding
  124  drygpu ended a hang or a stall
  125  drygpu could not work, or could not emulate part of a program that went on to pass
  126  the command cannot run
  127  the command does not exist"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "drygpu run [OPTIONS] [--] PROGRAM [ARGS...]"
    parser.epilog = _EPILOG
    add, default = parser.add_argument, Settings()
    add(
        "--gpus",
        type=option_values.gpus,
        default=default.gpus,
        metavar="N",
        help="GPUs on each node, 0 to 64 (default: 2)",
    )
    add(
        "--nodes",
        type=option_values.nodes,
        default=1,
        metavar="N",
        help="run the command once on each of N virtual nodes",
    )
    models = f"{', '.join(GPU_MODELS)} (default: {default.gpu_model})"
    add("--gpu-model", type=option_values.gpu_model, default=default.gpu_model, metavar="NAME", help=models)
    add("--memory", type=option_values.memory, metavar="SIZE", help="of each GPU, such as 16GiB (default: the model's)")
    add("--report", metavar="FILE", help="write the result as JSON, after a clean run too")
    add("--strict", action="store_true", help="exit with 1 if the program passes with any finding")
    add(
        "--timeout",
        type=option_values.seconds,
        metavar="S",
        help="end the run after S seconds and show each rank's stack",
    )


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """Options end where the program begins. What follows is the program's, untouched, even `--gpus` or `--`."""
    end = 0
    while end < len(arguments) and (word := arguments[end]).startswith("-") and word != "--" and word[:2] != "-m":
        end += 1 if word in _SWITCHES or "=" in word else 2
    options = parser.parse_args(arguments[:end])
    rest = list(arguments[end:])
    options.program = rest[1:] if rest[:1] == ["--"] else rest
    return options


def main(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except (status.Refusal, SetupError, config.ConfigError) as error:
        _complain(str(error))
        return error.status if isinstance(error, status.Refusal) else status.CANNOT_WORK


def _run(options: argparse.Namespace) -> int:
    if os.name != "posix":
        raise SetupError("running programs needs Linux or macOS. On Windows, use WSL2.")
    # These need POSIX, and `--help` does not need them.
    from drygpu.launch import gathering, verdict
    from drygpu.launch.session import Session
    from drygpu.launch.signals import Relay
    from drygpu.launch.supervisor import Supervisor
    from drygpu.machine.start import build

    report_file = None if options.report is None else ReportFile(options.report)
    command = program.resolve(options.program)
    wanted = config.load(Path.cwd())
    if report_file:
        report_file.clear()
    if program.uses_this_python(command):
        build.prepare()
    shape = Settings(options.gpus, options.gpu_model, options.memory, nodes=options.nodes)
    with Relay() as relay, Session(shape) as session:
        ending = Supervisor(session, relay).run(command, options.timeout)
        written = records.read(session.folder)
        if reasons := gathering.breakages_in(written):
            raise SetupError(reasons[0])
        report = verdict.judge(session, written, ending, wanted)
        saved = _deliver(report, report_file)
    if ending.status == -signal.SIGINT:  # a shell stops its loop only if the command itself died of Ctrl-C
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return verdict.exit_status(report, ending, strict=options.strict) or (0 if saved else status.CANNOT_WORK)


def _deliver(report: Report, file: ReportFile | None) -> bool:
    """Whether the report was saved. It is shown either way."""
    saved = True
    if file:
        try:
            file.write(json.render(report))
        except status.Refusal as error:
            _complain(str(error))
            saved = False
    _say("\n" * bool(report.findings) + terminal.render(report, colour=terminal.use_colour(sys.stderr)))
    return saved


def _complain(message: str) -> None:
    _say("drygpu: " + "".join(f"{terminal.plain(line)}\n" for line in message.rstrip().split("\n")))


def _say(text: str) -> None:
    """A closed or full standard error does not change the exit status."""
    if sys.stderr is None:
        return
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        with contextlib.suppress(OSError):  # or Python would try again as it exits, and then exit with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
