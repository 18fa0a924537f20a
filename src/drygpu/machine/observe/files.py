"""Tells its listeners of each file that the program is about to write."""

from __future__ import annotations

import builtins
import functools
import io
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from drygpu.machine import patch

# Each is called with the caller's frame, the absolute path, and whether the file's content is replaced.
listeners: list[Callable[[FrameType, str, bool], None]] = []


@functools.cache
def install() -> None:
    for owner in (builtins, io):
        patch.observe(owner, "open", before=_opening)
        patch.wrap(owner, "open", staticmethod)  # like a built-in function, it must not bind as a class's attribute
    patch.observe(torch.serialization, "_open_zipfile_writer", before=_replacing)
    patch.when_imported("safetensors.torch", lambda module: patch.observe(module, "save_file", before=_saving))


def _opening(caller: FrameType, file: Any, mode: Any = "r", *rest: Any, **named: Any) -> None:
    if isinstance(mode, str) and ("w" in mode or "a" in mode or "x" in mode):
        _tell(caller, file, "w" in mode)


def _replacing(caller: FrameType, file: Any, *rest: Any) -> None:
    _tell(caller, file, True)


def _saving(caller: FrameType, tensors: Any, filename: Any, *rest: Any, **named: Any) -> None:
    _tell(caller, filename, True)


def absolute(file: Any) -> str | None:
    """None for a descriptor, a stream or a name that cannot be opened."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    try:
        return os.path.realpath(os.fsdecode(file))
    except (OSError, ValueError):
        return None


def _tell(caller: FrameType, file: Any, replaces: bool) -> None:
    if (path := absolute(file)) and not path.startswith(("/dev/", "/proc/")):
        for listener in listeners:
            listener(caller, path, replaces)
