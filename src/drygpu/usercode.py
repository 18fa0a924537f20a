"""Which files are the user's own, and which belong to an installed package that a finding may still point into."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType

from drygpu.findings import Finding, Location

_PACKAGE = os.path.dirname(__file__) + os.sep
_EXAMPLES = _PACKAGE + "demos" + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = os.path.dirname(sys.executable) + os.sep

_FUNCTION = 1  # inspect.CO_OPTIMIZED, without the cost of importing that module
_INSTALLED = ("site-packages", "dist-packages")
# Packages that start other people's code. Starting one does not make it the user's project.
_RUNNERS = frozenset(
    """IPython _pytest accelerate coverage debugpy deepspeed drygpu execnet ipykernel ipykernel_launcher joblib
    lightning nose2 pytest ray submitit torch torchx""".split()
)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def variables_of(frame: FrameType) -> dict[str, object]:
    """A copy of a frame's variables. Reading them keeps nothing alive that the function later drops."""
    table, code = frame.f_locals, frame.f_code
    variables = dict(table)
    # Before Python 3.13 a function's frame keeps the table that it has just filled. Three references (the frame's,
    # ours, the argument) mean that neither locals() nor a debugger is using it.
    if code.co_flags & _FUNCTION and type(table) is dict and sys.getrefcount(table) == 3 and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            table.pop(name, None)
    return variables


def _package_of(path: str) -> str | None:
    """The top-level package or module that an installed file belongs to."""
    parts = path.split(os.sep)
    folders = [place for place, part in enumerate(parts[:-1]) if part in _INSTALLED]
    return parts[folders[-1] + 1].removesuffix(".py") if folders else None


def _projects() -> Iterator[str | None]:
    """The installed packages that are the user's own work."""
    # The one that was started, with `python -m` or by its command.
    files = [frame.f_code.co_filename for frame in frames_from(sys._getframe())]
    mains = (getattr(sys.modules.get(name), "__file__", None) or "" for name in ("__main__", "__mp_main__"))
    for main in mains:
        yield (
            next(filter(None, map(_package_of, reversed(files))), None)
            if main.startswith(_SCRIPTS)
            else _package_of(main)
        )
    for folder in (entry for entry in sys.path if os.path.basename(entry) in _INSTALLED and os.path.isdir(entry)):
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            # One whose source is in the working folder, as when tests run against the built package.
            if any(os.path.isfile(os.path.join(above, name, "__init__.py")) for above in (os.curdir, "src")):
                yield name
            # One that pip installed from a folder.
            elif name.endswith(".dist-info") and '"dir_info"' in _read(folder, name, "direct_url.json"):
                tops = (line.partition(",")[0].partition("/")[0] for line in _read(folder, name, "RECORD").splitlines())
                yield from (top.removesuffix(".py") for top in set(tops))


def _read(*parts: str) -> str:
    try:
        with open(os.path.join(*parts), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


_PROJECTS = sorted({name for name in _projects() if name and name.isidentifier()} - _RUNNERS)

# The core's frame reader cannot call Python, so the rule is data that both sides apply: the first row whose
# text is in "\n" + path decides, and a path that matches none is the user's.
RULES: tuple[tuple[str, bool], ...] = (
    ("\n" + _EXAMPLES, True),
    ("\n<ipython-input", True),
    ("\n<stdin>", True),
    ("\n<python-input", True),
    ("\n<", False),
    ("\n" + _PACKAGE, False),
    *((f"/{folder}/{name}{end}", True) for folder in _INSTALLED for name in _PROJECTS for end in ("/", ".py")),
    ("\n" + _STANDARD_LIBRARY, False),
    ("\n" + _SCRIPTS, False),
    *((f"/{folder}/", False) for folder in _INSTALLED),
)


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return next((verdict for text, verdict in RULES if text in "\n" + path), True)


@functools.lru_cache(maxsize=4096)
def is_package_file(path: str) -> bool:
    """Whether a file is of an installed package that may hold a bug, which torch and pytest are taken not to."""
    return not is_user_file(path) and _package_of(path) not in (None, "torch", "drygpu", "_pytest", "pluggy")


def short_path(path: str | os.PathLike[str]) -> str:
    """The path from the working folder, if it is inside that."""
    with contextlib.suppress(OSError):  # the working folder was removed
        return str(path).removeprefix(os.path.join(os.getcwd(), ""))
    return str(path)


def short_location(place: Location) -> Location:
    return dataclasses.replace(place, file=short_path(place.file))


def with_short_paths(finding: Finding) -> Finding:
    cause, crash = (place and short_location(place) for place in (finding.cause, finding.crash))
    return dataclasses.replace(finding, cause=cause, crash=crash, related=tuple(map(short_location, finding.related)))


def user_stack(frame: FrameType | None = None) -> list[Location]:
    """The user's lines on this thread's stack, innermost first."""
    frames = (each for each in frames_from(frame or sys._getframe(1)) if is_user_file(each.f_code.co_filename))
    return [Location(each.f_code.co_filename, each.f_lineno or each.f_code.co_firstlineno) for each in frames]


def user_line() -> Location | None:
    """The innermost of the user's lines on this thread's stack."""
    return next(iter(user_stack()), None)
