"""Says what drygpu cannot emulate, where it would otherwise guess."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from drygpu import usercode
from drygpu.findings import Finding
from drygpu.protocol import records

SWITCH_OFF = "Switch it off for this run, or check this part on a real GPU."


class Unsupported(RuntimeError):
    """The program needs something that only a real GPU has. It is no bug in the program."""

    drygpu_rule = "unsupported"


def refuse(what: str, fix: str | None = None) -> NoReturn:
    """Raise, and leave a finding that stands even if the program catches the error."""
    message = f"drygpu cannot emulate {what}."
    line = usercode.user_line()
    records.write_finding(Finding("unsupported", "unsupported", message, cause=line, fix=fix or SWITCH_OFF))
    raise Unsupported(message)


def refusing(what: str, fix: str | None = None) -> Callable[..., NoReturn]:
    """A stand-in for a function that cannot be emulated."""

    def stand_in(*args: Any, **kwargs: Any) -> NoReturn:
        refuse(what, fix)

    return stand_in
