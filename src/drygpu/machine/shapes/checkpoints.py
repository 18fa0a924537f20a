"""torch.save and torch.load without the bytes of large tensors.

A file with made-up values starts with `MARK`, which no other reader gets past, and torch's own archive follows it.
"""

from __future__ import annotations

import functools
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import patch, values
from drygpu.machine.cuda.storage import as_bytes
from drygpu.protocol import records
from drygpu.protocol.shapes import Values
from drygpu.settings import KEEP_IN

# A pickle that names a function which does not exist, so that the reader's error says what the file is.
MARK = b"\x80\x02cdrygpu\nthis_file_holds_made_up_values_and_loads_only_with_shapes_only\n."
_MADE_UP = ".made-up"  # an empty record of this name stands beside each storage that is not real

_saving = threading.local()
_written: set[str] = set()


def install() -> None:
    patch.wrap(torch.serialization, "_save", _without_bytes)
    patch.wrap(torch.serialization, "_load", _with_hollow_storages)
    for name, marking in (("save", _marking), ("load", _unmarking)):
        patch.wrap(torch.serialization, name, marking)
        patch.replace(torch, **{name: getattr(torch.serialization, name)})


def may_write(path: str | os.PathLike[str]) -> bool:
    """Whether made-up values may go to this path. Under `drygpu run`, the launcher puts earlier files back."""
    place = os.path.realpath(path)
    if KEEP_IN in os.environ or place in _written or not os.path.isfile(place) or not os.path.getsize(place):
        _written.add(place)
        return True
    records.write_note(f"{os.fspath(path)} was left as it is, because the values to be saved there are made up.")
    return False


class _Archive:
    """Stands before torch's writer or reader of archives, and passes on whatever it does not define."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


class _Writer(_Archive):
    def write_record(self, name: str, data: Any, size: int) -> None:
        held = values.of(as_bytes(data)) if isinstance(data, torch.UntypedStorage) else Values.REAL
        if held:
            _saving.made_up = True
            self._archive.write_record(name + _MADE_UP, "", 0)
        if held != Values.HOLLOW:
            self._archive.write_record(name, data, size)


class _Reader(_Archive):
    def get_storage_from_record(self, name: str, size: int, kind: Any) -> torch.Tensor:
        dtype = sys._getframe(1).f_locals.get("dtype", torch.uint8)  # a record does not say what it holds
        blank = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
        if values.of(blank) == Values.HOLLOW:
            return blank
        if not self._archive.has_record(name + _MADE_UP):
            return self._archive.get_storage_from_record(name, size, kind)
        if has_bytes := self._archive.has_record(name):
            blank.untyped_storage().copy_(self._archive.get_storage_from_record(name, size, kind).untyped_storage())
        values.make_up(blank, keep=has_bytes)
        return blank


def _without_bytes(save: Callable[..., None]) -> Callable[..., None]:
    return lambda saved, archive, *rest, **named: save(saved, _Writer(archive), *rest, **named)


def _with_hollow_storages(load: Callable[..., Any]) -> Callable[..., Any]:
    return lambda archive, *rest, **named: load(_Reader(archive), *rest, **named)


def _marking(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save(obj: Any, f: Any, *arguments: Any, **named: Any) -> None:
        _saving.made_up, draft = False, io.BytesIO()
        original(obj, draft, *arguments[:2], **named | {"_use_new_zipfile_serialization": True})
        if not _saving.made_up:
            original(obj, f, *arguments, **named)
        elif not isinstance(f, str | os.PathLike) or may_write(f):
            with torch.serialization._open_file_like(f, "wb") as file:
                file.write(MARK + draft.getvalue())
                file.flush()

    return save


def _unmarking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(f: Any, *arguments: Any, **named: Any) -> Any:
        with torch.serialization._open_file_like(f, "rb") as file:
            start = file.tell()
            if file.read(len(MARK)) == MARK:
                f, named = io.BytesIO(file.read()), named | {"mmap": False}
            else:
                file.seek(start)
        return original(f, *arguments, **named)

    return load
