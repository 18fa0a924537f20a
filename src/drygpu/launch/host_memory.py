"""Notices that a run is about to fill this machine's memory, before the kernel kills something for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from drygpu.findings import Finding
from drygpu.report.memory import size
from drygpu.settings import Settings

_MARGIN = 1 / 25  # of the memory: room to end the run and to report
_LOOKS_AHEAD = 3  # a run that grows fast is ended if this many more looks would find nothing left
_BLAMED_ABOVE = 1 / 4  # of the memory. If the run holds less, something else has filled the machine
_CGROUPS = Path("/sys/fs/cgroup")
# The files of a control group's limit and use, and the prefix in its statistics, in versions 2 and 1.
_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


class HostMemory:
    def __init__(self, settings: Settings, living: Callable[[], Sequence[psutil.Process]]) -> None:
        self._settings, self._living = settings, living
        self._groups = list(_control_groups())
        self._left: int | None = None

    def shortage(self) -> Finding | None:
        """Call this several times a second."""
        left, total = min([_machine(), *filter(None, map(_room, self._groups))])
        shrinkage, self._left = (self._left or left) - left, left
        # However fast it grows, a run goes on while a quarter is left: it may only be loading its model.
        if left > max(total * _MARGIN, min(shrinkage * _LOOKS_AHEAD, total / 4)):
            return None
        held = sum(map(_resident, self._living()))
        if held < total * _BLAMED_ABOVE:
            return None
        message = (
            f"The run holds {size(held)} of this machine's memory, and only {size(left)} is left, so drygpu ended it."
        )
        return Finding("unsupported", "unsupported", message, fix=advice(self._settings))


def advice(settings: Settings) -> str:
    if settings.shapes_only:
        return "Run fewer ranks, with --live-ranks, or load less data."
    return "Add --shapes-only, with which large tensors take no memory."


def _machine() -> tuple[int, int]:
    """The free bytes and the total."""
    memory = psutil.virtual_memory()
    has_room = memory.available > memory.total / 2  # then swap does not matter, and it is slower to read
    return memory.available + (0 if has_room else psutil.swap_memory().free), memory.total


def _control_groups() -> Iterator[tuple[Path, str, str, str]]:
    """The groups that limit this process, as in a container or a cluster's job."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = _CGROUPS / controllers / path.lstrip("/")
                limit, use, prefix = _FILES[bool(controllers)]
                limited = (folder for folder in (own, *own.parents) if (folder / limit).exists())
                yield from ((folder, limit, use, prefix) for folder in limited)


def _room(group: tuple[Path, str, str, str]) -> tuple[int, int] | None:
    """The free bytes and the limit, if it has one. Cached files count as free, because the kernel drops them first."""
    folder, limit, use, prefix = group
    try:
        total, used = (int((folder / name).read_text()) for name in (limit, use))
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return total - used + sum(int(statistics[f"{prefix}{name}_file"]) for name in ("active", "inactive")), total
    except (OSError, ValueError, KeyError):
        return None


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0
