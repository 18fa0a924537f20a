"""Results that are not there yet. As with NCCL, a call only enqueues: the rank blocks when it first needs the data."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from drygpu.findings import Finding, Location
from drygpu.machine import core, values
from drygpu.machine.nccl import link
from drygpu.protocol import records, wire
from drygpu.usercode import user_line

_BACKLOG = 32  # calls that a rank may be ahead of the others; each holds a copy of its input
_PAUSE = 0.01  # seconds that a rank waits at each further call; it must not block, since on a GPU it would not

_lock = threading.RLock()
_pending: list[Pending] = []  # oldest first


def install() -> None:
    core.on_deferred_use(_before_use)
    core.on_synchronize(_before_synchronize)
    os.register_at_fork(after_in_child=_pending.clear)


class Pending:
    """One operation, from its posting until `deliver` has written its outputs.

    `awaited`: the program has ordered its stream after it, so a real GPU would stand still while it does.
    """

    def __init__(
        self,
        operation: link.Operation,
        outputs: Sequence[torch.Tensor],
        deliver: Callable[[], None],
        *,
        group: object,
        device: int,
        awaited: bool,
        name: str = "",
        line: Location | None = None,
    ) -> None:
        self.operation, self.group, self.device, self.awaited = operation, group, device, awaited
        self.streams: set[tuple[int, int]] = set()  # the device and the id of each stream that waits for it
        self.settled = False
        self.ordered = awaited  # the program may have made its reads wait for the result, so no race is reported
        self.name, self.line = name, line  # of the call, for messages
        self._deliver: Callable[[], None] | None = deliver
        self._outputs = [output for output in outputs if output.numel()]
        self._extents = [_extent(output) for output in self._outputs]
        with _lock:
            _pending.append(self)
            for output, (storage, _, _) in zip(self._outputs, self._extents, strict=True):
                core.defer(output, storage)

    def hold_stream(self) -> None:
        self.awaited = True
        self.order()
        self.streams.add(stream_of(self.device))

    def order(self) -> None:
        """A group runs its calls in turn, so whoever has waited for one has waited for those before it."""
        for each in list(_pending):
            each.ordered |= each.group is self.group and each.operation.number <= self.operation.number

    def fills(self, storage: int) -> bool:
        """Whether one of the outputs is this whole storage."""
        outputs = zip(self._outputs, self._extents, strict=True)
        return any(extent == (storage, 0, output.untyped_storage().nbytes()) for output, extent in outputs)

    def wait(self, how: link.How | None = None) -> None:
        if self.settled:
            return
        try:
            self._block(how or ("stream" if self.awaited else "eager"))
        finally:
            if self.operation.ended:
                self.settle()

    def _block(self, how: link.How) -> None:
        link.current().wait(self.operation, how)

    def ready(self) -> bool:
        return self.operation.payloads is not None

    def writes(self, storage: int, start: int = 0, stop: int = 1 << 63) -> bool:
        return any(mine == storage and first < stop and start < last for mine, first, last in self._extents)

    def settle(self, *, abandon: bool = False) -> None:
        with _lock:
            if self.settled:
                return
            # An output's memory may be gone: FSDP frees the buffer of a prefetch that it turns out not to need.
            intact = all(_extent(out) == was for out, was in zip(self._outputs, self._extents, strict=True))
            if self._deliver and intact and not abandon and self.operation.error is None:
                with records.guard(f"delivering the result of {self.name}"), on_host():
                    self._deliver()
            self.settled = True
            _pending.remove(self)
            for output, (storage, _, _) in zip(self._outputs, self._extents, strict=True):
                if not any(other.writes(storage) for other in _pending):
                    core.undefer(output)
            self._outputs, self._extents, self._deliver = [], [], None
        if any(payload.file for payloads in self.operation.payloads or () for payload in payloads):
            link.current().send(wire.Collected(self.operation.number))
        if self.operation.payloads:
            self.operation.payloads = ()


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """drygpu's own arithmetic is not the program's: no mode, autograd or autocast may see it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(), values.computed():
        yield


def stream_of(device: int) -> tuple[int, int]:
    return device, torch.cuda.current_stream(device).stream_id


def holding_stream(device: int) -> list[link.Operation]:
    """The operations that the current stream waits for, and so anything that is enqueued on it now."""
    held = [each for each in list(_pending) if each.streams and not each.operation.ended]
    stream = stream_of(device) if held else None
    return [each.operation for each in held if stream in each.streams]


def need(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for whatever will write to these tensors. Other slices of the same buffer do not count."""
    if _pending:
        extents = [_extent(tensor) for tensor in tensors if tensor.numel()]
        for each in list(_pending):
            if any(each.writes(*extent) for extent in extents):
                each.wait()


def settle_awaited(tensor: torch.Tensor) -> None:
    """Wait as the next kernel on this tensor would, for the calls that the program has ordered it after."""
    for each in list(_pending):
        if each.awaited and each.writes(tensor.untyped_storage()._cdata):
            each.wait()


def is_unwritten(tensor: torch.Tensor) -> bool:
    return any(each.writes(tensor.untyped_storage()._cdata) for each in list(_pending))


def collect() -> None:
    """Deliver what has arrived, and slow down a rank that runs far ahead of the others."""
    if len(_pending) > _BACKLOG:
        link.current().wait_at_most(_pending[0].operation, _PAUSE)
    link.current().poll()
    for index, each in enumerate(waiting := list(_pending)):
        # A result that nothing has waited for stays pending, so that a read before its wait() is noticed.
        if each.ready() and (each.ordered or index < len(waiting) - _BACKLOG):
            each.wait()


def of(group: Any = None) -> list[Pending]:
    return [each for each in list(_pending) if group is None or each.group is group]


def _extent(tensor: torch.Tensor) -> tuple[int, int, int]:
    """A tensor's storage, its first byte there, and the byte after its last."""
    storage = tensor.untyped_storage()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return storage._cdata, start, min(start + span * tensor.element_size(), storage.nbytes())


def _before_use(storage: int) -> None:
    for each in list(_pending):
        if each.writes(storage):
            if not each.ordered and each.fills(storage):
                _warn_of_race(each.name, each.line)
            each.wait()


def _warn_of_race(call: str, line: Location | None) -> None:
    message = (
        f"The result of an asynchronous {call} is used before its wait(). NCCL works on a stream of its own, "
        "so a GPU may read the old numbers, or some of each."
    )
    use = user_line()
    related = (Location(use.file, use.line, "the result is used here"),) if use else ()
    fix = "Keep the Work that the call returns, and call its wait() before the tensor is used."
    records.write_finding(Finding("collective-not-awaited", "warning", message, line, None, related, fix))


def _before_synchronize(device: int) -> None:
    """The program may be waiting for one stream or event only, so block on just the calls that hold the current one."""
    for each in list(_pending):
        each.ordered = True
        if each.streams and stream_of(device) in each.streams:
            each.wait("host")
