"""What the transport tells whoever listens. The observers subscribe here, so that it need not know them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec

from drygpu.protocol import records

if TYPE_CHECKING:
    from drygpu.machine.nccl.sites import Stack

Arguments = ParamSpec("Arguments")


class Announcement(Generic[Arguments]):
    def __init__(self, what: str) -> None:
        self._what = what
        self.listeners: list[Callable[Arguments, None]] = []

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        for listener in self.listeners:
            try:
                listener(*arguments, **keywords)
            except Exception:
                records.write_fault(f"observing {self._what}")


joined: Announcement[[]] = Announcement("a rank that joins its job")
leaving: Announcement[[]] = Announcement("a rank that leaves a group")
connected: Announcement[[int]] = Announcement("the GPU of a new communicator")
# Its name, its inputs on the host, the group's members and the caller's stack.
collective: Announcement[[str, Sequence[Any], tuple[int, ...], Stack]] = Announcement("a collective")
