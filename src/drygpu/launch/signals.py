"""Signals reach the program exactly once, as they would without drygpu.

The program shares the launcher's process group, so Ctrl-C reaches it directly and must not be passed on again,
while `kill PID` reaches the launcher alone and must be. To tell the two apart, a shell in the same group (the
witness) exits on any such signal. If it has exited, the whole group got the signal.
"""

from __future__ import annotations

import queue
import signal
import subprocess
from typing import Any

_RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_WITNESS = f"trap exit {' '.join(number.name[3:] for number in _RELAYED)}; read line"
_WITNESS_DELAY = 0.2  # seconds for the witness to exit. A signal to the launcher alone is passed on that much later


class Relay:
    """Catches signals while it is entered. Only the main thread can use it."""

    def __enter__(self) -> Relay:
        self._caught: queue.SimpleQueue[int] = queue.SimpleQueue()
        # A signal that is ignored, as under nohup, stays so: the program inherits that.
        wanted = [number for number in _RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers: dict[int, Any] = {
            number: signal.signal(number, lambda caught, _: self._caught.put(caught))
            for number in (*wanted, signal.SIGCHLD)
        }
        self.witness = _start_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_witness()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait(self, seconds: float) -> tuple[int, bool]:
        """Sleep until a signal comes or a child ends. Returns the signal or 0, and whether the program had it too."""
        try:
            number = self._caught.get(timeout=seconds)
        except queue.Empty:
            return 0, False
        if number == signal.SIGCHLD:
            return 0, False
        try:
            self.witness.wait(_WITNESS_DELAY)
        except subprocess.TimeoutExpired:
            return number, False
        self._end_witness()
        self.witness = _start_witness()
        return number, True

    def _end_witness(self) -> None:
        self.witness.kill()
        self.witness.communicate()


def _start_witness() -> subprocess.Popen[bytes]:
    quiet = subprocess.DEVNULL
    return subprocess.Popen(["/bin/sh", "-c", _WITNESS], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={})
