"""Places in the user's code, as the core records them."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from drygpu.findings import Location


class Site(NamedTuple):
    """An expression in the user's code. Columns count UTF-8 bytes, as in `ast`; Python 3.10 has none."""

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None

    def location(self, note: str | None = None) -> Location:
        return Location(self.file, self.line, note)


class NativeSite(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), *((name, ctypes.c_int) for name in Site._fields[1:]))


def site_at(address: int | None) -> Site | None:
    if not address:
        return None
    site = NativeSite.from_address(address)
    rest = (None if value < 0 else value for value in (site.column, site.end_line, site.end_column))
    return Site(site.file.decode("utf-8", "surrogatepass"), site.line, *rest)
