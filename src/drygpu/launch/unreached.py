"""Finds the processes of a run that imported torch without getting the virtual GPUs. It needs Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from drygpu.findings import Finding, not_checked
from drygpu.launch import processes
from drygpu.protocol import records

_INTERVAL = 0.25  # importing torch takes longer, so no such process is missed
_SHARE = 0.05  # of one core: the most that looking may take, on a machine with very many processes
_FIX = (
    "Keep DRYGPU_SETTINGS and PYTHONPATH in its environment. A Python of another environment is not reached with "
    "-I or -E, and none is with -S."
)


class Unreached:
    def __init__(self, folder: str, find: processes.Finder) -> None:
        self._folder, self._find = folder, find
        self._next = time.monotonic() + _INTERVAL
        self._found: list[Finding] = []

    def look(self) -> None:
        """Call this often."""
        began = time.monotonic()
        if began < self._next:
            return
        for process in self._find():
            if not os.path.exists(f"{self._folder}/{process.pid}{records.SUFFIX}") and _has_plain_torch(process.pid):
                command = processes.command_of(process)
                finding = not_checked(f"`{command}` imported torch without the virtual GPUs, and ran unchecked.", _FIX)
                self._found += [finding] if command and finding not in self._found else []
        self._next = began + max(_INTERVAL, (time.monotonic() - began) / _SHARE)

    def take(self) -> tuple[Finding, ...]:
        found, self._found = self._found, []
        return tuple(found)


def _has_plain_torch(pid: int) -> bool:
    """Whether it has torch without the stand-in for the driver, which drygpu loads just before torch."""
    with contextlib.suppress(OSError):
        loaded = Path(f"/proc/{pid}/maps").read_bytes()
        return b"/libtorch_python.so" in loaded and b"/no_driver-" not in loaded
    return False
