"""One run of a command on virtual GPUs, from its start to its report."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from drygpu.config import Config
from drygpu.findings import Report
from drygpu.launch import program
from drygpu.launch.collect import Collector, exit_status
from drygpu.launch.session import Session
from drygpu.launch.signals import Relay
from drygpu.launch.supervisor import Supervisor
from drygpu.machine.start import build
from drygpu.protocol import records
from drygpu.settings import Settings


class Result(NamedTuple):
    report: Report
    status: int  # the program's own, as Popen gives it: negative for a signal
    events: Sequence[records.Record[Any]] = ()

    def exit_status(self, *, strict: bool = False) -> int:
        return exit_status(self.report, self.status, strict=strict)

    def pass_on_interrupt(self) -> None:
        """A shell stops its loop only if the command itself died of Ctrl-C."""
        if self.status == -signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def run(
    command: Sequence[str],
    shape: Settings,
    wanted: Config,
    *,
    tell: Callable[[str], None],
    timeout: float | None = None,
    keep_events: bool = False,
) -> Result:
    """Run a command that `program.resolve` gave. Only the main thread can call this. `tell` gets news of progress."""
    if program.uses_this_python(command):
        build.prepare()
    with Relay() as relay, Session(shape) as session:
        collector = Collector(session.settings, wanted, session.arbiter)
        ending = Supervisor(session, relay, collector, tell).run(command, timeout)
        return Result(collector.conclude(ending), ending.status, records.read(session.folder) if keep_events else ())
