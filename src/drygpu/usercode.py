"""Which files are the user's own. Findings name lines in these, never in a library."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

from drygpu.findings import Location

_PACKAGE = os.path.dirname(__file__) + os.sep
_EXAMPLES = _PACKAGE + "demos" + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = os.path.dirname(sys.executable) + os.sep

# The core's frame reader cannot call Python, so the rule is data that both sides apply: the first row whose
# text is in "\n" + path decides, and a path that matches none is the user's.
RULES: tuple[tuple[str, bool], ...] = (
    ("\n" + _EXAMPLES, True),
    ("\n<ipython-input", True),
    ("\n<stdin>", True),
    ("\n<python-input", True),
    ("\n<", False),
    ("\n" + _PACKAGE, False),
    ("\n" + _STANDARD_LIBRARY, False),
    ("\n" + _SCRIPTS, False),
    ("/site-packages/", False),
    ("/dist-packages/", False),
)


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return next((verdict for text, verdict in RULES if text in "\n" + path), True)


def user_stack(frame: FrameType | None = None) -> list[Location]:
    """The user's lines on this thread's stack, innermost first."""
    frame = frame or sys._getframe(1)
    stack = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            stack.append(Location(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno))
        frame = frame.f_back
    return stack


def user_line() -> Location | None:
    """The innermost of the user's lines on this thread's stack."""
    return next(iter(user_stack()), None)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
