"""`drygpu run`: the steps of a run in order."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from drygpu import config
from drygpu.findings import Report
from drygpu.launch import program
from drygpu.launch.options import add_arguments, parse, settings
from drygpu.launch.report_file import ReportFile
from drygpu.protocol import status
from drygpu.report import json, terminal
from drygpu.settings import SetupError

__all__ = ["add_arguments", "main", "parse"]


def main(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except (status.Refusal, SetupError, config.ConfigError) as error:
        _tell(str(error))
        return error.status if isinstance(error, status.Refusal) else status.CANNOT_WORK


def _run(options: argparse.Namespace) -> int:
    if os.name != "posix":
        raise SetupError("running programs needs Linux or macOS. On Windows, use WSL2.")
    # These need POSIX, and `--help` does not need them.
    from drygpu.launch.collect import Collector, exit_status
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
    shape = settings(options)
    with Relay() as relay, Session(shape) as session:
        collector = Collector(session.settings, wanted, session.arbiter)
        ending = Supervisor(session, relay, collector, _tell).run(command, options.timeout)
        report = collector.conclude(ending)
        saved = _deliver(report, report_file)
    if ending.status == -signal.SIGINT:  # a shell stops its loop only if the command itself died of Ctrl-C
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return exit_status(report, ending.status, strict=options.strict) or (0 if saved else status.CANNOT_WORK)


def _deliver(report: Report, file: ReportFile | None) -> bool:
    """Whether the report was saved. It is shown either way."""
    saved = True
    if file:
        try:
            file.write(json.render(report))
        except status.Refusal as error:
            _tell(str(error))
            saved = False
    _say("\n" * bool(report.findings) + terminal.render(report, colour=terminal.use_colour(sys.stderr)))
    return saved


def _tell(message: str) -> None:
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
