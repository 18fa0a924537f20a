"""A shortened run must not cost the user their real results, so each older file that it changes or removes is kept.

csrc/keeper.cpp puts such files in a hidden store while the program runs, where it neither finds nor removes them.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import itertools
import os
import shutil
import stat
import sys
import tempfile
import time
from pathlib import Path

from drygpu.machine.start import build, cache
from drygpu.settings import KEEP_IN, KEEP_NONE_IN, SetupError
from drygpu.usercode import short_path

SUFFIX = ".before-drygpu"
MADE_UP_SUFFIX = ".shapes-only"
_MOST_NAMED = 5  # a run may remove a whole folder, and the notes must not bury the findings
_JOURNALS = ("-wal", "-journal")  # SQLite applies a file with such an ending to the database that it finds beside it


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
        self._began = _mark_start(self._store)
        self.environment = {
            "LD_PRELOAD": ":".join(filter(None, [os.environ.get("LD_PRELOAD"), str(library)])),
            KEEP_IN: str(self._store),
            KEEP_NONE_IN: os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")),
        }

    def hand_back(self) -> tuple[str, ...]:
        """Put each old file in or beside the place that it had. Returns notes for the report."""
        paths: dict[Path, Path] = {}
        for index in self._store.glob("*.path"):
            with contextlib.suppress(OSError):
                paths[index] = Path(os.fsdecode(index.read_bytes()))
        older, in_use = set(paths.values()), _open_for_writing() if self._put_back and paths else set()
        kept, lost = [], []
        for index, path in sorted(paths.items()):
            with contextlib.suppress(OSError):  # then the index stays in the store, and the last note says so
                stored, header = index.with_suffix(""), index.with_suffix(".header")
                journals, goes_back = self._new_journals(path, older), self._put_back and str(path) not in in_use
                # The index and the copies each have the time that the file had when they were made.
                first_copy = next(filter(os.path.exists, (header, stored)), path)
                if _written_at(first_copy) > max(self._began, _written_at(index)):
                    lost.append(f"The run changed {short_path(path)} in place, and it was too large to copy first.")
                elif journals and first_copy is path:
                    shutil.copy2(path, stored)
                if header.exists() and not stored.exists():
                    kept += _hand_back_header(header, path, goes_back=goes_back)
                if stored.exists() and (journals or not (path.is_file() and filecmp.cmp(stored, path, shallow=False))):
                    kept += self._restore(stored, path, journals) if goes_back else [_put_beside(stored, path)]
                index.unlink()
        named = "" if self._put_back else f", each with {SUFFIX} after its name"
        notes = _first_few(lost, "It changed {} more such files.") + _first_few(kept, f"So are {{}} more files{named}.")
        if any(self._store.glob("*.path")):
            return (*notes, f"Other earlier files are in {self._store}, each with its name in a .path file.")
        shutil.rmtree(self._store, ignore_errors=True)
        return tuple(notes)

    def _new_journals(self, path: Path, older: set[Path]) -> list[Path]:
        """Those of a database that the run left open, as it does when --steps ends it."""
        journals = (Path(f"{path}{ending}") for ending in _JOURNALS)
        return [
            each for each in journals if each not in older and _written_at(each) > self._began and each.stat().st_size
        ]

    def _restore(self, stored: Path, path: Path, journals: list[Path]) -> list[str]:
        """Move the run's file out of the way, and give the old one its place again."""
        free, written = _free_name(path, MADE_UP_SUFFIX), ""
        for journal in journals:
            journal.rename(f"{free}{journal.name.removeprefix(path.name)}")
        if os.path.lexists(path):
            path.rename(free)
            written = f" What the run wrote is in {short_path(free)}."
        shutil.move(stored, path)
        return [f"The run changed or removed {short_path(path)}, and the earlier file is put back.{written}"]


def _mark_start(store: Path) -> int:
    """A file that is newer than `start` is the run's own. File times move in ticks, so this waits for the next one."""
    start, probe = store / "start", store / "probe"
    start.touch()
    probe.touch()
    while probe.stat().st_mtime_ns <= start.stat().st_mtime_ns:
        time.sleep(0.001)
        probe.touch()
    return start.stat().st_mtime_ns


def _written_at(path: Path) -> int:
    return path.stat().st_mtime_ns if os.path.isfile(path) else 0


def _open_for_writing() -> set[str]:
    """The run has ended, so these files are in use by something else, such as a real job, and must stay in place."""
    found = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:
                found.add(os.readlink(link))
    return found


def _first_few(notes: list[str], rest: str) -> list[str]:
    more = len(notes) - _MOST_NAMED
    return sorted(notes)[:_MOST_NAMED] + ([rest.format(more)] if more > 0 else [])


def _put_beside(stored: Path, path: Path) -> str:
    free = _free_name(path, SUFFIX)
    shutil.move(stored, free)
    return f"The run changed or removed {short_path(path)}. The earlier file is kept as {short_path(free)}."


def _hand_back_header(stored: Path, path: Path, *, goes_back: bool) -> list[str]:
    """For a large file of which the run changed nothing else."""
    old = stored.read_bytes()
    with path.open("r+b") as file:
        if (new := file.read(len(old))) == old:
            return []
        free = _free_name(path, f".header{MADE_UP_SUFFIX if goes_back else SUFFIX}")
        free.write_bytes(new if goes_back else old)
        if goes_back:
            os.pwrite(file.fileno(), old, 0)
    what = "The earlier ones are put back, and the run's are in" if goes_back else "The earlier ones are kept as"
    return [f"The run changed the first {len(old)} bytes of {short_path(path)}. {what} {short_path(free)}."]


def _free_name(path: Path, suffix: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (Path(f"{path}{suffix}{f'-{number}' if number > 1 else ''}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
