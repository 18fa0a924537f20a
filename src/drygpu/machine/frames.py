"""Gives the core a way to read the user's current line."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from drygpu import usercode
from drygpu.machine import core
from drygpu.machine.start import build
from drygpu.protocol.site import NativeSite, Site, site_at
from drygpu.settings import SetupError

_interned: dict[tuple[str, CodeType, int], NativeSite] = {}
_reader: Any = None  # kept alive for the core
_library: ctypes.PyDLL | None = None


def _read_frames() -> int | None:
    """What csrc/frames.cpp does, for any Python, at the price of taking the GIL at each allocation."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not usercode.is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return None
    code = frame.f_code
    key = (code.co_filename, code, frame.f_lasti)
    if key not in _interned:
        positions: Any = getattr(code, "co_positions", tuple)()
        _, end_line, column, end_column = next(itertools.islice(positions, frame.f_lasti // 2, None), [None] * 4)
        numbers = (-1 if value is None else value for value in (frame.f_lineno, column, end_line, end_column))
        _interned[key] = NativeSite(code.co_filename.encode("utf-8", "surrogatepass"), *numbers)
    return ctypes.addressof(_interned[key])


def _native_reader() -> Any:
    global _library
    library = _library = ctypes.PyDLL(str(build.frames().locate()))
    library.drygpu_seen_site.argtypes, library.drygpu_seen_site.restype = [ctypes.c_size_t], ctypes.c_void_p
    for text, is_users in usercode.RULES:
        library.drygpu_add_file_rule(text.encode("utf-8", "surrogatepass"), is_users)
    return library.drygpu_read_frames


def allocating_lines() -> set[Site]:
    """The user's lines that have allocated a tensor in this process."""
    native = itertools.takewhile(bool, map(_library.drygpu_seen_site, itertools.count())) if _library else ()
    sites = map(site_at, (*native, *map(ctypes.addressof, list(_interned.values()))))
    return {site.whole_line for site in sites if site}


def install() -> None:
    global _reader
    try:
        _reader = _native_reader()
    except (SetupError, OSError):  # no compiler, no Python headers, or an unknown frame layout
        _reader = ctypes.CFUNCTYPE(ctypes.c_void_p)(core.untraced(_read_frames))
    core.native.set_frame_reader(ctypes.cast(_reader, ctypes.c_void_p))
    atexit.register(core.native.set_frame_reader, None)  # thread states die before daemon threads do
