"""`drygpu.enable()`: virtual GPUs for the calling process, a notebook's kernel or a script."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from drygpu import config
from drygpu.findings import Exercised, Report
from drygpu.launch import gathering, option_values
from drygpu.launch.host import Host
from drygpu.machine.start import startup
from drygpu.protocol import records, status
from drygpu.protocol.records import Record
from drygpu.report import terminal
from drygpu.settings import Settings, SetupError

_enabled: _Watcher | None = None


def enable(gpus: int = 2, *, memory: str | int | None = None, gpu_model: str = "A100") -> None:
    """Give this process and its children `gpus` virtual GPUs. Call it before anything asks torch about CUDA.

    In a notebook a diagnosis appears under the cell that failed, and in a script when it exits.
    Under `drygpu run` or `pytest --drygpu` it does nothing. Raises SetupError if drygpu cannot work here.
    """
    global _enabled
    shape = Settings(
        option_values.gpus(gpus),
        option_values.gpu_model(gpu_model),
        None if memory is None else option_values.memory(memory),
    )
    if _enabled:
        if shape != _enabled.shape:
            raise SetupError("drygpu is already enabled with other settings. Restart Python to change them.")
    elif outer := Settings.from_environment():
        if outer.gpus != shape.gpus:
            warnings.warn(f"drygpu.enable({gpus}) is ignored: this run already has {outer.gpus} GPUs.", stacklevel=2)
    else:
        ipython = sys.modules.get("IPython")
        shell = ipython and ipython.get_ipython()
        _enabled = _Cells(shape, shell) if shell else _Script(shape)


class _Watcher:
    def __init__(self, shape: Settings, host: Host) -> None:
        self.shape = shape
        self._host = host
        self._tail = gathering.Tail(host.session.folder)
        self._machines: list[Record] = []
        self._pid = os.getpid()
        atexit.register(self._at_exit)  # before torch's handlers and capture's, so that it runs after them
        try:
            self._config = config.load(Path.cwd())
            startup.now(host.settings)
        except BaseException:
            atexit.unregister(self._at_exit)
            host.close()
            raise

    def _at_exit(self) -> None:
        self._host.close()

    def _news(self) -> Report:
        """What has happened since the last call."""
        new = self._tail.read()
        found = gathering.diagnoses([*self._machines, *new])
        self._machines += [record for record in new if record["type"] in ("process", "gpu")]
        findings = gathering.presentable([*found, *self._host.take_hang(), *self._host.take_findings()], self._config)
        broken = [f"drygpu could not work in a child: {reason}" for reason in gathering.breakages_in(new)]
        used = Exercised(gathering.gpus_in(self._machines, self.shape.gpus), self._host.ranks, self._host.collectives)
        return Report("failed" if findings else "passed", findings, used, (*gathering.notes_in(new), *broken))


class _Script(_Watcher):
    def __init__(self, shape: Settings) -> None:
        self._finishing = threading.Lock()
        self._finished = False
        super().__init__(shape, Host(shape, on_hang=self._finish))

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            for child in multiprocessing.active_children():  # Python itself would wait for these, but later
                if not child.daemon:
                    child.join()
            self._finish()

    def _finish(self) -> None:
        """Called by the watchdog after a hang, or at exit, whichever comes first."""
        with self._finishing:
            if not self._finished:
                self._finished = True
                hung = self._host.session.arbiter.hung.is_set()
                self._report()
                if hung:  # or the script would print a traceback on seeing its ranks die
                    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                self._host.close()
                if hung:
                    os._exit(status.HUNG)

    def _report(self) -> None:
        """The script's exit status cannot be known from inside, so the last line gives no verdict."""
        report = self._news()
        text = terminal.render(report, colour=terminal.use_colour(sys.stderr), summary=False)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"{text}drygpu: {terminal.exercised(report.exercised)}", file=sys.stderr, flush=True)


class _Cells(_Watcher):
    def __init__(self, shape: Settings, shell: Any) -> None:
        super().__init__(shape, Host(shape))
        self._shell = shell
        self._cell = contextlib.ExitStack()
        self._before_cell()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def _before_cell(self, _: object = None) -> None:
        self._cell.close()
        self._cell.enter_context(self._host.step())

    def _after_cell(self, result: Any) -> None:
        from drygpu.machine import observe

        self._cell.close()
        if error := result and result.error_in_exec:
            observe.record_failure(error)
        report = self._news()
        records.forget()
        observe.forget()
        if report.findings or report.notes:
            in_browser = hasattr(self._shell, "kernel") and not os.environ.get("NO_COLOR")
            colour = in_browser or terminal.use_colour(sys.stderr)
            sys.stderr.write(terminal.render(report, colour=colour, summary=False, name_of=self._cell_name))

    def _cell_name(self, file: str) -> str:
        """In[3], not the temporary file that the kernel compiled it as."""
        names = (self._shell.compile.format_code_name(name) for name in (file, os.path.abspath(file)))
        return next((name[1] for name in names if name), file)
