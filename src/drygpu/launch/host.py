"""A run that lives inside the user's own process, as under `pytest --drygpu` and `drygpu.enable()`."""

from __future__ import annotations

import _thread
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator

import psutil

from drygpu.findings import Finding
from drygpu.launch import background, environment, processes, stack_dumps
from drygpu.launch.collect import Collector, Ending
from drygpu.launch.host_memory import HostMemory
from drygpu.launch.session import Session
from drygpu.launch.unreached import Unreached
from drygpu.protocol import records
from drygpu.settings import Settings, SetupError

_INTERRUPT = signal.SIGVTALRM  # SIGALRM is pytest-timeout's, and programs use SIGUSR1 and SIGUSR2
_TICK = 0.1
_TIME_TO_NOTICE = 1.0  # for a test or a process to end by itself, before drygpu steps in
_TIME_TO_FREE = 10.0  # for the interrupted code to free its memory, before it is interrupted again


class Hung(BaseException):
    """Raised in code that waits for ranks that hung. Not an Exception, so that no retry loop swallows it."""


class Host:
    """Gives this process's children the devices, and ends them when they hang, unless `on_hang` takes that over."""

    def __init__(self, shape: Settings, on_hang: Callable[[], None] | None = None) -> None:
        if int(os.environ.get("WORLD_SIZE") or 1) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
            raise SetupError("ranks that torchrun started must share one run. Put `drygpu run` before torchrun.")
        self.session = Session(shape)
        self.settings = self.session.settings
        variables = environment.for_children(self.settings)
        self._environment_before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._hang: list[Finding] | None = None
        self._unreached = Unreached(self.session.folder, lambda: processes.with_descendants([self._pid])[1:])
        self._step: object | None = None
        self._hung_step: object | None = None
        self._closed = threading.Event()
        self._on_hang = on_hang or self._recover
        threading.Thread(target=self._watch, name="drygpu-watchdog", daemon=True).start()

    def ending(self, *, failed: bool) -> Ending:
        """How a test or a cell ended, with any hang that was ended since the last call."""
        with self._lock:
            hang, self._hang = self._hang, None
            return Ending(int(failed), None if hang is None else "hung", (*(hang or ()), *self._unreached.take()))

    def unfinished(self, collector: Collector) -> tuple[Finding, ...]:
        """A finding if `close` will cut short work on GPUs. Children of multiprocessing are left to Python."""
        collector.refresh()
        managed = {self._pid, *(child.pid for child in multiprocessing.active_children())}
        left = [life.start.pid for life in collector.lives.running if life.used_gpu and life.start.pid not in managed]
        living = processes.with_descendants(left)
        return () if processes.wait(living, _TIME_TO_NOTICE) else (background.cut_short(living),)

    def others(self) -> list[psutil.Process]:
        """The run's processes, less this one and its cleanup."""
        family = processes.with_descendants([self._pid]) + processes.of_run(self.session.folder)
        return [each for each in dict.fromkeys(family) if each.pid not in (self._pid, self.session.cleanup.process.pid)]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """A test or a cell. If it goes on waiting after its ranks hung and were ended, it gets `Hung`."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(_INTERRUPT, self._raise_hung)
        self._step = object()
        try:
            yield
        finally:
            self._step = None
            signal.signal(_INTERRUPT, handler if callable(handler) else signal.SIG_IGN)

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed.is_set():
            return
        self._closed.set()
        processes.kill(lambda: processes.of_run(self.session.folder), wait_for_helpers=False)
        self.session.close()
        for name, value in self._environment_before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _watch(self) -> None:
        host_memory = HostMemory(self.settings, lambda: processes.with_descendants([self._pid]))
        while not self._closed.wait(_TICK):
            if shortage := host_memory.shortage():
                records.write(shortage)
                processes.kill(self._involved, wait_for_helpers=False)
                _thread.interrupt_main()
                self._closed.wait(_TIME_TO_FREE)
            with self._lock:
                self._unreached.look()
            if self.session.arbiter.hung.is_set():
                # This makes the ranks flush their output.
                stack_dumps.request(self.session.folder, self._involved())
                self._on_hang()

    def _recover(self) -> None:
        with self._lock:
            self._hung_step = self._step
            self._hang = [*(self._hang or ()), *self.session.arbiter.findings()]
            processes.kill(self._involved, wait_for_helpers=False)
            self.session.arbiter.reset()
        self._closed.wait(_TIME_TO_NOTICE)
        main = threading.main_thread().ident
        if main and self._step is not None and self._step is self._hung_step:
            signal.pthread_kill(main, _INTERRUPT)

    def _involved(self) -> list[psutil.Process]:
        """The ranks and the launchers between them and this process. A fixture's server is none of these."""
        others = {process.pid: process for process in self.others()}
        involved = {each.pid for each in records.read(self.session.folder) if each.rank is not None} & others.keys()
        for pid in list(involved):
            with contextlib.suppress(psutil.Error):
                involved |= {parent.pid for parent in others[pid].parents()} & others.keys()
        return processes.with_descendants(involved)

    def _raise_hung(self, *_: object) -> None:
        if self._step is not None and self._step is self._hung_step:
            raise Hung("drygpu proved that the ranks hang, and ended them.")
