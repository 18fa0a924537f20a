"""Notes the files that a run makes, so that the launcher can take them out of the next run's way."""

from __future__ import annotations

import builtins
import io
import os
from types import FrameType
from typing import Any

import torch

from drygpu.machine import patch
from drygpu.machine.compare import trace
from drygpu.protocol import records
from drygpu.protocol.training import Renamed, Wrote

_made: set[str] = set()


def install() -> None:
    for owner in (builtins, io):
        patch.observe(owner, "open", before=_opening)
        patch.wrap(owner, "open", staticmethod)  # like a built-in function, it must not bind as a class's attribute
    patch.observe(torch.serialization, "_open_zipfile_writer", before=_saving)
    patch.when_imported(
        "safetensors.torch",
        lambda module: patch.observe(
            module, "save_file", before=lambda caller, tensors, filename, *rest, **named: _saving(caller, filename)
        ),
    )
    patch.observe(os, "mkdir", before=_making_folder)
    patch.observe(os, "symlink", before=lambda caller, src, dst, *rest, **named: _making(dst))
    for name in ("rename", "replace"):
        patch.observe(os, name, before=_renaming)


def _opening(caller: FrameType, file: Any, mode: Any = "r", *rest: Any, **named: Any) -> None:
    if isinstance(mode, str) and ("w" in mode or "x" in mode):
        _making(file)


def _saving(caller: FrameType, file: Any, *rest: Any) -> None:
    if (path := _absolute(getattr(file, "name", None) if hasattr(file, "write") else file)) and path in _made:
        trace.remark(Wrote(path, is_result=True))
    _making(file, is_checkpoint=True)


def _making_folder(caller: FrameType, path: Any, mode: int = 0, *, dir_fd: int | None = None) -> None:
    if dir_fd is None:
        _making(path)


def _making(file: Any, *, is_checkpoint: bool = False) -> None:
    if (path := _absolute(file)) and (path in _made or not os.path.lexists(path)):
        _made.add(path)
        trace.remark(Wrote(path, is_checkpoint or trace.is_training))


def _renaming(caller: FrameType, src: Any, dst: Any, **folders: int | None) -> None:
    source, target = _absolute(src), _absolute(dst)
    if source and target and not any(folders.values()):
        if source in _made:
            _making(target)
        else:
            trace.remark(Renamed(source, target))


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
