"""A shortened run must not cost the user their real results, so each older file that it destroys is kept.

csrc/keeper.cpp puts such files in a hidden store while the program runs, where it neither finds nor removes them.
"""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from drygpu.machine.start import build, cache
from drygpu.machine.start.children import KEEP_IN, KEEP_NONE_IN
from drygpu.settings import SetupError

SUFFIX = ".before-drygpu"
MADE_UP_SUFFIX = ".shapes-only"
_MOST_NAMED = 5


class KeptFiles:
    def __init__(self, *, put_back: bool = False) -> None:
        """With `put_back`, each old file gets its place again, and what the run wrote there goes beside it."""
        self._put_back = put_back
        if sys.platform != "linux":
            raise SetupError("--batches and --steps need Linux, where drygpu can keep the files that a run overwrites.")
        library = build.keeper().locate()
        if any(separator in str(library) for separator in " :"):
            raise SetupError(f"{library} cannot be preloaded. Set {cache.VARIABLE} to a path with no space or colon.")
        # On the results' own file system a large file is kept by a link, and survives if drygpu is killed.
        home = os.getcwd() if os.access(".", os.W_OK) else None
        self._store = Path(tempfile.mkdtemp(prefix=".drygpu-kept-", dir=home)).resolve()
        _mark_start(self._store)
        self.environment = {
            "LD_PRELOAD": ":".join(filter(None, [os.environ.get("LD_PRELOAD"), str(library)])),
            KEEP_IN: str(self._store),
            KEEP_NONE_IN: os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")),
        }

    def hand_back(self) -> tuple[str, ...]:
        """Put each old file beside the place that it had. Returns notes for the report."""
        kept, stranded = [], False
        for index in sorted(self._store.glob("*.path")):
            try:
                kept += self._restore(index.with_suffix(""), Path(os.fsdecode(index.read_bytes())))
                index.unlink()
            except OSError:
                stranded = True
        notes = sorted(kept)
        if len(notes) > _MOST_NAMED:
            named = "" if self._put_back else f", each with {SUFFIX} after its name"
            notes[_MOST_NAMED:] = [f"So are {len(notes) - _MOST_NAMED} more files{named}."]
        if stranded:
            return (*notes, f"Other earlier files are in {self._store}, each with its name in a .path file.")
        shutil.rmtree(self._store, ignore_errors=True)
        return tuple(notes)

    def _restore(self, stored: Path, path: Path) -> list[str]:
        return (_put_back if self._put_back else _put_beside)(stored, path)


def _mark_start(store: Path) -> None:
    """A file that is newer than `start` is the run's own. File times move in ticks, so this waits for the next one."""
    start, probe = store / "start", store / "probe"
    start.touch()
    probe.touch()
    while probe.stat().st_mtime_ns <= start.stat().st_mtime_ns:
        time.sleep(0.001)
        probe.touch()


def _put_beside(stored: Path, path: Path) -> list[str]:
    if path.is_file() and filecmp.cmp(stored, path, shallow=False):
        return []
    free = _free_name(path, SUFFIX)
    shutil.move(stored, free)
    return [f"The run overwrote or removed {_short(path)}. The earlier file is kept as {_short(free)}."]


def _put_back(stored: Path, path: Path) -> list[str]:
    if path.is_file() and filecmp.cmp(stored, path, shallow=False):
        return []
    free, written = _free_name(path, MADE_UP_SUFFIX), ""
    if os.path.lexists(path):
        path.rename(free)
        written = f" What the run wrote is in {_short(free)}."
    shutil.move(stored, path)
    return [f"The run overwrote or removed {_short(path)}, and the earlier file is put back.{written}"]


def _free_name(path: Path, suffix: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (Path(f"{path}{suffix}{f'-{number}' if number > 1 else ''}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _short(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))
