"""`drygpu.enable()`: virtual GPUs for the calling process, a notebook's kernel or a script."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

from drygpu import config
from drygpu.launch import collect, option_values
from drygpu.launch.background import Background
from drygpu.launch.host import Host
from drygpu.machine.start import lifetime, startup
from drygpu.protocol import records
from drygpu.report import terminal
from drygpu.settings import Settings, SetupError

_TICK = 0.1

_enabled: _Watcher | None = None


def enable(
    gpus: int = 2, *, memory: str | int | None = None, gpu_model: str = "A100", shapes_only: bool = False
) -> None:
    """Give this process and its children `gpus` virtual GPUs. Call it before anything asks torch about CUDA.

    In a notebook a diagnosis appears under the cell that failed, and in a script when it exits.
    Under `drygpu run` or `pytest --drygpu` it does nothing. Raises SetupError if drygpu cannot work here.
    """
    global _enabled
    shape = Settings(
        option_values.gpus(gpus),
        option_values.gpu_model(gpu_model),
        None if memory is None else option_values.memory(memory),
        shapes_only=bool(shapes_only),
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
        self._pid = os.getpid()
        atexit.register(self._at_exit)  # before torch's handlers and the observers', so that it runs after them
        try:
            self._collector = collect.Collector(host.settings, config.load(Path.cwd()), host.session.arbiter)
            startup.now(host.settings)
        except BaseException:
            atexit.unregister(self._at_exit)
            host.close()
            raise

    def _at_exit(self) -> None:
        self._host.close()


class _Script(_Watcher):
    def __init__(self, shape: Settings) -> None:
        self._finishing = threading.Lock()
        self._finished = False
        self._status: object = None
        super().__init__(shape, Host(shape, on_hang=self._finish))
        lifetime.exit_listeners.append(lambda status, at_once: setattr(self, "_status", status))

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        for child in multiprocessing.active_children():  # Python itself would do this, but later
            if child.daemon:
                child.terminate()
            child.join()
        failed = bool(self._status or getattr(sys, "last_value", None))
        left = Background(self._collector, self._host.others, lambda text: _say(f"drygpu: {terminal.plain(text)}\n"))
        while not (failed or left.is_over()):
            time.sleep(_TICK)
        self._finish(left.end(int(failed)))

    def _finish(self, ending: collect.Ending | None = None) -> None:
        """Called at exit, or without an `ending` by the watchdog after a hang, whichever comes first."""
        with self._finishing:
            if self._finished:
                return
            self._finished = True
            ending = ending or collect.Ending(stopped="hung")
            seen = self._host.ending(failed=False).findings
            report = self._collector.conclude(dataclasses.replace(ending, findings=(*ending.findings, *seen)))
            # The script may yet exit with a status of its own, so a verdict is printed only if it replaces 0.
            overrules, colour = report.outcome != "passed" and not ending.status, terminal.use_colour(sys.stderr)
            last_line = terminal.last_line(report, colour=colour, verdict=overrules)
            _say(f"{terminal.render(report, colour=colour, summary=False)}{last_line}\n")
            if ending.stopped:  # or the script would print a traceback on seeing its ranks die
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            self._host.close()
            if ending.stopped:
                os._exit(collect.exit_status(report, 0))
            lifetime.exit_instead_of_zero(collect.exit_status(report, 0) if overrules else 0)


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
        report = self._collector.collect(self._host.ending(failed=bool(error)))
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


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(text, end="", file=sys.stderr, flush=True)
