"""The file of `--report` or `--html`.

It is written whole or not at all. An earlier report is removed before the run, and no other file is ever replaced.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile

from drygpu.protocol.status import Refusal
from drygpu.report import html

_KEYS = {"version", "outcome", "exercised", "findings"}
_LARGEST = 64 << 20  # a larger file is no report, and is not read


class ReportFile:
    def __init__(self, path: str) -> None:
        """Refuses now a path that could not be written after the run."""
        self._name = path
        if os.path.isdir(path) or not os.path.basename(path):
            raise Refusal(f"the report's path, {path!r}, names a folder. Name a file in it.")
        self._is_stream = os.path.exists(path) and (
            path.startswith(("/dev/std", "/dev/fd/")) or not os.path.isfile(path)
        )
        self._path = path if self._is_stream else os.path.realpath(path)
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise self._refusal("Permission denied")
        self._keep_other_files()
        if not self._is_stream:
            try:
                tempfile.TemporaryFile(dir=os.path.dirname(self._path)).close()
            except OSError as error:
                raise self._refusal(error.strerror) from error

    def clear(self) -> None:
        if not self._is_stream:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def write(self, text: str) -> None:
        self._keep_other_files()  # the program may have written one there meanwhile
        target = self._path if self._is_stream else f"{self._path}.{os.getpid()}.part"
        try:
            with open(target, "a" if self._is_stream else "w", encoding="utf-8") as file:
                file.write(text)
            if not self._is_stream:
                os.replace(target, self._path)
        except OSError as error:
            if not self._is_stream:
                with contextlib.suppress(OSError):
                    os.unlink(target)
            raise self._refusal(error.strerror) from error

    def _keep_other_files(self) -> None:
        if not self._is_stream and os.path.exists(self._path) and not _is_replaceable(self._path):
            raise self._refusal("it holds something that is not a report of drygpu's")

    def _refusal(self, reason: str | None) -> Refusal:
        return Refusal(f"cannot write the report to {self._name!r}: {reason}. Choose another path.")


def _is_replaceable(path: str) -> bool:
    """An earlier report, or an empty file such as `mktemp` makes."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST)
        is_page = data.startswith(html.START.encode())
        return not data or is_page or (isinstance(held := json.loads(data), dict) and held.keys() >= _KEYS)
    except (OSError, ValueError, RecursionError):
        return False
