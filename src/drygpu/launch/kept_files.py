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
from pathlib import Path

from drygpu.machine.start import build, cache
from drygpu.machine.start.children import KEEP_IN, KEEP_NONE_IN
from drygpu.settings import SetupError

SUFFIX = ".before-drygpu"
_MOST_NAMED = 5


class KeptFiles:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise SetupError("--batches and --steps need Linux, where drygpu can keep the files that a run overwrites.")
        library = build.keeper().locate()
        if any(separator in str(library) for separator in " :"):
            raise SetupError(f"{library} cannot be preloaded. Set {cache.VARIABLE} to a path with no space or colon.")
        # On the results' own file system a large file is kept by a link, and survives if drygpu is killed.
        home = os.getcwd() if os.access(".", os.W_OK) else None
        self._store = Path(tempfile.mkdtemp(prefix=".drygpu-kept-", dir=home)).resolve()
        (self._store / "start").touch()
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
                kept += _put_beside(index.with_suffix(""), Path(os.fsdecode(index.read_bytes())))
                index.unlink()
            except OSError:
                stranded = True
        notes = [f"The run overwrote or removed {old}. The earlier file is kept as {new}." for old, new in sorted(kept)]
        if len(notes) > _MOST_NAMED:
            notes[_MOST_NAMED:] = [f"So are {len(notes) - _MOST_NAMED} more files, each with {SUFFIX} after its name."]
        if stranded:
            return (*notes, f"Other earlier files are in {self._store}, each with its name in a .path file.")
        shutil.rmtree(self._store, ignore_errors=True)
        return tuple(notes)


def _put_beside(stored: Path, path: Path) -> list[tuple[str, str]]:
    if path.is_file() and filecmp.cmp(stored, path, shallow=False):
        return []
    names = (Path(f"{path}{SUFFIX}{f'-{number}' if number > 1 else ''}") for number in itertools.count(1))
    free = next(name for name in names if not os.path.lexists(name))
    free.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(stored, free)
    here = os.path.join(os.getcwd(), "")
    return [(str(path).removeprefix(here), str(free).removeprefix(here))]
