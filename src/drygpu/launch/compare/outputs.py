"""Leaves the user's files as each run found them, so that neither the next run nor a real job resumes from it.

Nothing is deleted. What a run wrote is moved to a new folder, and the earlier files go back to their places.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from drygpu.diagnose.compare.traces import Trace
from drygpu.launch.kept_files import KeptFiles
from drygpu.protocol.training import Renamed, Wrote
from drygpu.usercode import short_path

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")
_CACHE_NAMES = ("__pycache__", ".cache", ".triton", "torchinductor_", "torchelastic_")


class Shelf:
    """The folder for the files of all the runs. It is made when the first one needs it."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self.runs = 0

    def take(self, path: Path) -> None:
        here = Path.cwd()
        if self._folder is None:
            self._folder = Path(
                tempfile.mkdtemp(prefix="drygpu-compare-", dir=here if os.access(here, os.W_OK) else None)
            )
        inside = path.relative_to(here) if path.is_relative_to(here) else Path("elsewhere", *path.parts[1:])
        target = self._folder / f"run-{self.runs}" / inside
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)

    def notes(self) -> list[str]:
        if self._folder is None:
            return []
        name = short_path(self._folder)
        return [f"What the runs saved is in {name}, so that nothing resumes from it. Earlier files are as they were."]


class Outputs(KeptFiles):
    """The files of one run."""

    def __init__(self, shelf: Shelf, trace: str) -> None:
        super().__init__(put_back=True)
        self._shelf, self._trace = shelf, trace
        shelf.runs += 1

    def hand_back(self) -> tuple[str, ...]:
        trace = Trace(self._trace)
        written = list(trace.remarks(Wrote))
        folders = {each.path for each in written if not os.path.isfile(each.path)}  # one rank makes, another renames
        renamed = []
        for each in trace.remarks(Renamed):
            if each.source in folders and os.path.isdir(each.target) and not os.path.lexists(each.source):
                written.append(Wrote(each.target, is_result=True))
            else:
                renamed.append(each)
        results = _results(written)
        # A renamed file's old name may be taken by a result, and its new one may be in a folder that the run made.
        failures = self._shelve(each for each in results if str(each) in {source for source, _ in renamed})
        for source, target in reversed(renamed):
            try:
                if os.path.lexists(target) and not os.path.lexists(source) and not _is_cached(Path(target)):
                    os.rename(target, source)
                    results = [each for each in results if not each.is_relative_to(source)]
            except OSError as error:
                failures.append(f"{target} could not be given back its name, {source}: {error.strerror}.")
        return (*failures, *self._shelve(results), *super().hand_back())

    def _shelve(self, paths: Iterable[Path]) -> list[str]:
        failures = []
        for path in filter(os.path.lexists, paths):
            try:
                self._shelf.take(path)
            except OSError as error:
                failures.append(f"{path} could not be moved out of the next run's way: {error.strerror}.")
        return failures

    def _restore(self, stored: Path, path: Path, journals: list[Path]) -> list[str]:
        for each in filter(os.path.lexists, (*journals, path)):
            self._shelf.take(each)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(stored, path)
        return []


def _results(written: list[Wrote]) -> list[Path]:
    """What to move away, outermost first. Data prepared before training stays, with a folder that holds only that."""
    paths = {Path(each.path) for each in written if not _is_cached(Path(each.path))}
    results = {Path(each.path) for each in written if each.is_result} & paths
    holders = {folder for path in results for folder in path.parents} & paths
    return sorted({*results, *holders, *(path for path in paths if _holds_no_file(path))})


def _holds_no_file(path: Path) -> bool:
    return path.is_dir() and not any(files for _, _, files in os.walk(path))


def _is_cached(path: Path) -> bool:
    """A working folder that is itself in a cache does not make its files a cache."""
    here = Path.cwd()
    folders = (Path(os.path.realpath(os.environ[name])) for name in _CACHE_VARIABLES if os.environ.get(name))
    if any(path.is_relative_to(folder) and not here.is_relative_to(folder) for folder in folders):
        return True
    parts = path.relative_to(here).parts if path.is_relative_to(here) else path.parts
    return any(part.startswith(_CACHE_NAMES) for part in parts)
