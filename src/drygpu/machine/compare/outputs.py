"""Notes the files that a run makes, so that the launcher can take them out of the next run's way."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

import torch

from drygpu.machine import patch
from drygpu.machine.compare import trace
from drygpu.machine.observe import files
from drygpu.protocol import records, training
from drygpu.protocol.training import Renamed, Wrote

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors")
_made: set[str] = set()


def install() -> None:
    files.install()
    files.listeners.append(_writing)
    patch.observe(os, "mkdir", before=_making_folder)
    patch.observe(os, "symlink", before=lambda caller, src, dst, *rest, **named: _making(dst))
    for name in ("rename", "replace"):
        patch.observe(os, name, before=_renaming)


def _writing(caller: FrameType, path: str, replaces: bool) -> None:
    _making(
        path, is_checkpoint=caller.f_code.co_filename == torch.serialization.__file__ or path.endswith(_CHECKPOINTS)
    )


def _making_folder(caller: FrameType, path: Any, mode: int = 0, *, dir_fd: int | None = None) -> None:
    if dir_fd is None:
        _making(path)


def _making(file: Any, *, is_checkpoint: bool = False) -> None:
    if (path := _absolute(file)) and (path in _made or not os.path.lexists(path)):
        _made.add(path)
        trace.remark(Wrote(path, is_checkpoint or trace.is_training))


def _renaming(caller: FrameType, src: Any, dst: Any, **folders: int | None) -> None:
    source, target = _absolute(src), _absolute(dst)
    if not (target and os.path.lexists(src)) or any(folders.values()):
        return
    is_older = os.lstat(src).st_mtime < os.stat(training.path_of(trace.folder, "plan")).st_mtime
    if source and source not in _made and (is_older or os.path.isdir(source)):
        trace.remark(Renamed(source, target))
    else:  # such as a temporary file, which is opened by its descriptor
        _making(target, is_checkpoint=target.endswith(_CHECKPOINTS))


def _absolute(file: Any) -> str | None:
    """None for a descriptor, a stream, a name that cannot be opened, and what is the system's or drygpu's own."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    try:
        folder, name = os.path.split(os.path.abspath(os.fsdecode(file)))
        path = os.path.join(os.path.realpath(folder), name)
    except (OSError, ValueError):
        return None
    own = (os.path.dirname(trace.folder), records.folder() or trace.folder)
    return None if path.startswith(("/dev/", "/proc/", *(each + os.sep for each in own))) else path
