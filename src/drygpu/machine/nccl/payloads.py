"""Moves tensors between ranks: small ones inside the messages, large ones through files in the run's folder.

A rank copies its input out when it posts a call, and each member reads what it needs once the call has matched.
So a call can end while other members do something else, every dtype travels, and no port is opened.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator, Sequence

import torch

from drygpu.machine import unsupported, values
from drygpu.protocol.shapes import Values
from drygpu.protocol.wire import Payload

_LARGEST_INLINE = 8 << 10  # bytes; the arbiter copies an inline payload once for each member
_MOST_IDLE_FILES = 16  # enough for the buckets of one step, without holding on to much of the disk


class Outbox:
    """A rank's files. Reusing them spares the operating system from finding fresh pages for every call."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._idle: list[str] = []
        self._numbers = itertools.count()

    def pack(self, tensors: Sequence[torch.Tensor]) -> Payload:
        held = values.of(*tensors)
        return Payload(values=held) if held == Values.HOLLOW else self._pack(tensors)._replace(values=held)

    def _pack(self, tensors: Sequence[torch.Tensor]) -> Payload:
        tensors = [tensor.contiguous() for tensor in tensors]
        offsets = (0, *itertools.accumulate(tensor.nbytes for tensor in tensors))
        if offsets[-1] <= _LARGEST_INLINE or self._folder is None:
            return Payload(offsets, b"".join(map(_memory, tensors)))
        try:
            path = self._idle.pop()
        except IndexError:
            path = os.path.join(self._folder, f"{os.getpid()}-{next(self._numbers)}.payload")
        try:
            with _opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
                for tensor, offset in zip(tensors, offsets, strict=False):
                    _write(descriptor, _memory(tensor), offset)
        except OSError as error:
            what = f"a collective of {offsets[-1]} bytes, because its temporary folder fails ({error.strerror})"
            unsupported.refuse(what, "Point TMPDIR at a folder with more room.")
        return Payload(offsets, file=path)

    def free(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path + ".shared")
        if len(self._idle) < _MOST_IDLE_FILES:
            self._idle.append(path)
        else:
            with contextlib.suppress(OSError):
                os.unlink(path)


def unpack(payload: Payload, into: torch.Tensor, index: int = 0, skip: int = 0) -> None:
    """Fill a host tensor from the payload's tensor number `index`, after its first `skip` bytes."""
    if not into.is_contiguous():
        dense = torch.empty(into.shape, dtype=into.dtype, device="cpu")
        unpack(payload, dense, index, skip)
        into.copy_(dense)
        return
    start, memory = payload.offsets[index] + skip, _memory(into)
    if start + len(memory) > payload.offsets[-1]:
        raise EOFError("a rank sent less than the call that it matched")
    if payload.file is None:
        memory[:] = payload.data[start : start + len(memory)]
    else:
        _read(payload.file, memory, start)


def share(payload: Payload, result: torch.Tensor) -> None:
    """Leave a result beside a payload, for the members who have not yet worked it out. Both are freed together."""
    if payload.file:
        draft = f"{payload.file}.{os.getpid()}"
        with contextlib.suppress(OSError):  # the others then work the result out themselves
            with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
                _write(descriptor, _memory(result), 0)
            os.replace(draft, payload.file + ".shared")


def take_shared(payload: Payload, into: torch.Tensor) -> bool:
    if not payload.file or not os.path.exists(payload.file + ".shared"):
        return False
    _read(payload.file + ".shared", _memory(into), 0)
    return True


def _memory(tensor: torch.Tensor) -> memoryview:
    if not tensor.nbytes:
        return memoryview(bytearray())
    # ctypes keeps a class for every length that it has seen, so round the length up and cut the view.
    room = ctypes.c_char * (1 << tensor.nbytes.bit_length())
    return memoryview(room.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def _write(descriptor: int, memory: memoryview, offset: int) -> None:
    while memory:
        done = os.pwrite(descriptor, memory, offset)
        memory, offset = memory[done:], offset + done


def _read(path: str, memory: memoryview, offset: int) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        while memory:
            if not (done := os.preadv(descriptor, [memory], offset)):
                raise EOFError(f"{path} was cut short")
            memory, offset = memory[done:], offset + done


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
