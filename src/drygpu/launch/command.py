"""`drygpu run`, and how the commands that run programs speak to the user."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from drygpu import config
from drygpu.findings import Report
from drygpu.launch import program
from drygpu.launch.options import add_arguments, parse, settings
from drygpu.launch.report_file import ReportFile
from drygpu.protocol import status
from drygpu.report import html, json, terminal
from drygpu.settings import SetupError

__all__ = ["add_arguments", "main", "parse"]


def main(options: argparse.Namespace) -> int:
    return or_refusal(_run, options)


def or_refusal(command: Callable[[argparse.Namespace], int], options: argparse.Namespace) -> int:
    """The status of a command that runs programs. If it cannot, the reason is shown."""
    try:
        if os.name != "posix":
            raise SetupError("running programs needs Linux or macOS. On Windows, use WSL2.")
        return command(options)
    except (status.Refusal, SetupError, config.ConfigError) as error:
        tell(str(error))
        return error.status if isinstance(error, status.Refusal) else status.CANNOT_WORK


def _run(options: argparse.Namespace) -> int:
    from drygpu.launch.run import run  # it needs POSIX, and `--help` does not need it

    files = Files(options)
    command = program.resolve(options.program)
    wanted = config.load(Path.cwd())
    files.clear()
    result = run(command, settings(options), wanted, tell=tell, timeout=options.timeout)
    saved = files.deliver(result.report)
    result.pass_on_interrupt()
    return result.exit_status(strict=options.strict) or (0 if saved else status.CANNOT_WORK)


class Files:
    """The files of --report and --html."""

    def __init__(self, options: argparse.Namespace) -> None:
        if options.html and options.report and Path(options.html).resolve() == Path(options.report).resolve():
            raise status.Refusal("--report and --html name the same file. Give each its own.")
        self._json, self._page = (None if path is None else ReportFile(path) for path in (options.report, options.html))
        self._command = options.program

    def clear(self) -> None:
        for file in filter(None, (self._json, self._page)):
            file.clear()

    def deliver(self, report: Report, *, summary: bool = True) -> bool:
        """Whether the report was saved. It is shown either way."""
        saved = not self._page or _save(self._page, html.render(report, self._command))
        saved &= not self._json or _save(self._json, json.render(report))
        shown = terminal.render(report, colour=terminal.use_colour(sys.stderr), summary=summary)
        _say("\n" * bool(report.findings) + shown)
        return saved


def _save(file: ReportFile, text: str) -> bool:
    try:
        file.write(text)
    except status.Refusal as error:
        tell(str(error))
        return False
    return True


def tell(message: str) -> None:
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
