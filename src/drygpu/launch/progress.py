"""What the launcher says while a run goes on: where it stands when nothing happens, and a status line."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence

import psutil

from drygpu.wording import counted

_BUSY = 0.1  # of one core. A process that polls, or waits for another rank, takes a fifth of that or less
_INTERVAL = 1.0
_SHOW_AFTER = 10.0  # a shorter run needs no status line


class Activity:
    """How long it is since a process computed or a collective ended."""

    def __init__(self) -> None:
        self.memory = 0  # resident bytes of the host
        self._looked_at = self._active_at = time.monotonic()
        self._cpu: dict[int, float] = {}
        self._collectives = 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._looked_at + _INTERVAL

    @property
    def idle_for(self) -> float:
        return self._looked_at - self._active_at

    def look(self, living: Sequence[psutil.Process], collectives: int) -> None:
        now, earlier, self._cpu, self.memory = time.monotonic(), self._cpu, {}, 0
        for process in living:
            with contextlib.suppress(psutil.Error):
                self._cpu[process.pid] = sum(process.cpu_times()[:2])
                self.memory += process.memory_info().rss
        most = max((used - earlier.get(pid, 0.0) for pid, used in self._cpu.items()), default=0.0)
        was_suspended = now > self._looked_at + 10 * _INTERVAL  # so late a look means Ctrl-Z, and not a stall
        if most > _BUSY * _INTERVAL or collectives != self._collectives or was_suspended:
            self._active_at = now
        self._looked_at, self._collectives = now, collectives


class StatusLine:
    """The terminal's last row, taken out of the part that scrolls, so that the program's output never meets it."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._rows = 0  # of the terminal, while the row is taken

    def show(self, steps: int, collectives: int, memory: int) -> None:
        seconds, size = int(time.monotonic() - self._began), _foreground_terminal()
        if seconds < _SHOW_AFTER or size is None:
            return
        parts = [f"{seconds // 60}:{seconds % 60:02}", counted(steps, "step"), counted(collectives, "collective")]
        text = f"drygpu: {', '.join(parts)}, {memory / (1 << 30):.1f} GiB of host memory"[: size.columns - 1]
        # Down and up again makes room below the cursor without changing its column.
        taking = "" if size.lines == self._rows else f"\x1bD\x1bM\x1b7\x1b[1;{size.lines - 1}r\x1b8"
        if not self._rows:
            signal.signal(signal.SIGTSTP, self._suspend)
        self._rows = size.lines
        _write(f"{taking}\x1b7\x1b[{size.lines};1H\x1b[2K\x1b[0;2m{text}\x1b[0m\x1b8")

    def hide(self) -> None:
        if self._rows:
            _write(f"\x1b7\x1b[r\x1b[{self._rows};1H\x1b[2K\x1b8")
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            self._rows = 0

    def _suspend(self, *_: object) -> None:
        self.hide()
        signal.raise_signal(signal.SIGTSTP)


def _foreground_terminal() -> os.terminal_size | None:
    with contextlib.suppress(OSError):
        size = os.get_terminal_size(2)
        if os.environ.get("TERM", "dumb") != "dumb" and os.tcgetpgrp(2) == os.getpgrp() and size.lines > 2:
            return size
    return None


def _write(text: str) -> None:
    """With one system call, so that the program's output cannot land inside an escape sequence."""
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), text.encode())
