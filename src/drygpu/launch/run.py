"""One run of a command on virtual GPUs, from its start to its report."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from drygpu.config import Config
from drygpu.findings import Report
from drygpu.launch import program
from drygpu.launch.collect import Collector, exit_status
from drygpu.launch.kept_files import KeptFiles
from drygpu.launch.session import Session
from drygpu.launch.signals import Relay
from drygpu.launch.supervisor import Supervisor
from drygpu.machine.start import build
from drygpu.protocol import records, shapes
from drygpu.settings import Settings
from drygpu.wording import spans

_MOST_RESTARTS = 4  # a job may need other live ranks once for a pipeline, and once for each root of a broadcast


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
    keeper: Callable[[], KeptFiles] | None = None,
) -> Result:
    """Run a command that `program.resolve` gave. Only the main thread can call this. `tell` gets news of progress."""
    if program.uses_this_python(command):
        build.prepare()
    restarts = _MOST_RESTARTS if shape.shapes_only and not shape.live_ranks else 0
    notes: tuple[str, ...] = ()
    while True:
        with Relay() as relay, Session(_with_live_nodes(shape, command, may_restart=restarts > 0)) as session:
            collector = Collector(session.settings, wanted, session.arbiter)
            ending = Supervisor(session, relay, collector, tell).run(command, timeout, keeper)
            notes += ending.notes
            if not (ranks := collector.needed_ranks()):
                report = collector.conclude(dataclasses.replace(ending, notes=notes))
                return Result(report, ending.status, records.read(session.folder) if keep_events else ())
        tell(f"the job needs other ranks than those that run, so it starts again with ranks {spans(ranks)}.")
        shape, restarts = dataclasses.replace(shape, live_ranks=ranks), restarts - 1


def _with_live_nodes(shape: Settings, command: Sequence[str], *, may_restart: bool) -> Settings:
    """One torchrun can start the live ranks of every node."""
    if not shape.shapes_only:
        return shape
    nodes = (0,) if program.is_torchrun(command) else shapes.live_nodes(shape)
    return dataclasses.replace(shape, live_nodes=nodes, may_restart=may_restart)
