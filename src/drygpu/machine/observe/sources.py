"""The text of the user's files, taken at once: a temporary script or a notebook cell is gone after the run."""

from __future__ import annotations

import linecache
import os
import sys
import time
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, ModuleType

from drygpu.usercode import is_user_file

_MAX_CHARACTERS = 2_000_000  # for all files together, which keeps a record small in a large project
_STARTED = time.time()


def user_modules() -> dict[str, dict[str, object]]:
    """The globals of each of the user's imported files."""
    found = {}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            # A script loses its `__file__` after its last line.
            file = names.get("__file__") or getattr(names.get("__loader__"), "path", None)
            if isinstance(file, str) and file.endswith(".py") and is_user_file(file):
                found[file] = names
    return found


def texts(files: Iterable[str], running: Sequence[CodeType] = ()) -> dict[str, str]:
    """These files, then the user's other ones while there is room. `running` is code that they must still hold."""
    cells = [file for file, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None]
    found, room = {}, _MAX_CHARACTERS
    for file in dict.fromkeys([*files, *user_modules(), *filter(is_user_file, cells)]):
        if room > 0 and (text := _read(file, [code for code in running if code.co_filename == file])):
            found[file] = text
            room -= len(text)
    return found


def _read(file: str, running: list[CodeType]) -> str | None:
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
        written_since = os.stat(file).st_mtime > _STARTED
    except (OSError, SyntaxError, ValueError):
        return "".join(linecache.getlines(file))
    return None if written_since and not _holds(text, running) else text


def _holds(text: str, running: list[CodeType]) -> bool:
    """Whether a file that was written during the run has the running functions on the lines that they know."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            present = {_outline(code) for code in _nested(compile(text, "", "exec", dont_inherit=True))}
    except (SyntaxError, ValueError):
        return False
    return all(_outline(code) in present for code in running)


def _outline(code: CodeType) -> tuple[str, int, int]:
    return code.co_name, code.co_firstlineno, max((line or 0 for _, _, line in code.co_lines()), default=0)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
