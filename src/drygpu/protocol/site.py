"""Places in the user's code."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from drygpu.findings import Location


class Site(NamedTuple):
    """A line of the user's code, or with columns an expression on it.

    Columns count UTF-8 bytes, as in `ast`. Python 3.10 records none.
    """

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None

    @property
    def whole_line(self) -> Site:
        return Site(self.file, self.line)

    def location(self, note: str | None = None) -> Location:
        return Location(self.file, self.line, note)


class Caller(NamedTuple):
    """A running function of the user's."""

    site: Site
    function: str
    values: dict[str, str]  # numbers, flags and lengths (`len(loader)`), as text

    @property
    def file(self) -> str:
        return self.site.file

    @property
    def line(self) -> int:
        return self.site.line


class CallStack(NamedTuple):
    """How a rank came to a call."""

    frames: tuple[Caller, ...] = ()  # outermost first
    via: str = ""  # the library function that made the call on the user's behalf
    entry: str = ""  # the function of torch.distributed that was called

    @property
    def lines(self) -> tuple[Site, ...]:
        return tuple(frame.site for frame in self.frames)

    @property
    def innermost(self) -> Site | None:
        return self.frames[-1].site if self.frames else None


class NativeSite(ctypes.Structure):
    """A `Site` as the core keeps it."""

    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_int) for name in Site._fields[1:]))


def site_at(address: int | None) -> Site | None:
    if not address:
        return None
    site = NativeSite.from_address(address)
    rest = (None if value < 0 else value for value in (site.column, site.end_line, site.end_column))
    return Site(site.file.decode("utf-8", "surrogatepass"), site.line, *rest)
