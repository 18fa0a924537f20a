"""What the transport tells whoever listens. The observers subscribe here, so that it need not know them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from drygpu.machine.announcement import Announcement

if TYPE_CHECKING:
    from drygpu.machine.nccl.collectives import Plan
    from drygpu.machine.nccl.sites import Stack
    from drygpu.protocol.wire import Part

joined: Announcement[[]] = Announcement("a rank that joins its job")
leaving: Announcement[[]] = Announcement("a rank that leaves a group")
connected: Announcement[[int]] = Announcement("the GPU of a new communicator")
# Its name, its inputs on the host, the group's members and the caller's stack.
collective: Announcement[[str, Sequence[Any], tuple[int, ...], Stack]] = Announcement("a collective")
# An NCCL collective with the program's own tensors, in the program's grad mode.
planned: Announcement[[Plan, tuple[int, ...], Stack]] = Announcement("the tensors of a collective")
posted: Announcement[[Sequence[Part]]] = Announcement("a call to other ranks")  # of any backend
