"""Ends a run's processes and removes its folder if the launcher dies without doing so, as after SIGKILL.

This is a shell, in a session of its own, that waits on a pipe. If the pipe closes before the launcher has written
a line to it, the shell becomes a Python process that runs this module.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from drygpu.settings import VARIABLE, Settings

_SCRIPT = 'read dismissed || exec "$@"'
_CLEAN_UP = (
    "import sys; sys.path.insert(0, sys.argv[1]); from drygpu.launch.cleanup import clean_up; clean_up(sys.argv[2])"
)

waiting: list[subprocess.Popen[bytes]] = []  # they are the launcher's children, and no part of the program


class Cleanup:
    def __init__(self, folder: str) -> None:
        clean_up = [sys.executable, "-c", _CLEAN_UP, str(Path(__file__).parents[2]), folder]
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "drygpu-cleanup", *clean_up],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name != VARIABLE},
            start_new_session=True,
        )
        waiting.append(self.process)
        if self.process.stdin:  # a fork that kept the pipe open would hide the launcher's death
            os.register_at_fork(after_in_child=self.process.stdin.close)

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self.process.communicate(b"\n")
        waiting.remove(self.process)


def clean_up(folder: str) -> None:
    from drygpu.launch import processes
    from drygpu.protocol import records

    records.start(Settings(folder=folder))
    processes.kill(lambda: processes.of_run(folder))
    shutil.rmtree(folder, ignore_errors=True)
