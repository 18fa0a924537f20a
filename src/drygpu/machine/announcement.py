"""How a part of the machine tells the observers what happens, without knowing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec

from drygpu.machine import patch
from drygpu.protocol import records

Arguments = ParamSpec("Arguments")


class Announcement(Generic[Arguments]):
    """Calls its listeners in order. The error of one goes to the report, and stops neither the program nor the rest."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.listeners: list[Callable[Arguments, None]] = []

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        for listener in self.listeners:
            try:
                listener(*arguments, **keywords)
            except Exception:
                records.write_fault(f"observing {self._what}")


patch.never_compile(Announcement.__call__)
