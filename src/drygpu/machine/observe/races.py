"""Turns the races that the core's clocks find into warnings. Real hardware shows them only sometimes."""

from __future__ import annotations

import linecache
import re
import sys

from drygpu import usercode
from drygpu.findings import Finding, Location
from drygpu.machine import core
from drygpu.machine.cuda import streams
from drygpu.protocol import records
from drygpu.protocol.site import site_at

_ASKS_FOR_COPY = re.compile(r"non_blocking|\.(to|cuda|copy_)\(")

# Races among a library's own streams, such as Lightning's around DDP, are not reported: the user cannot order them.
_library_streams: set[tuple[int, int]] = set()


def _note_new_stream(device: int, stream: int) -> None:
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__new__" and frame.f_back:
        frame = frame.f_back
    if usercode.is_user_file(frame.f_code.co_filename):
        _library_streams.discard((device, stream))
    else:
        _library_streams.add((device, stream))


def _location(site: int, note: str | None = None) -> Location | None:
    found = site_at(site)
    return found.location(note) if found else None


def _stream(number: int) -> str:
    return f"stream {number}" if number else "the default stream"


def _stream_race(site: int, writes: bool, stream: int, other_site: int, wrote: bool, other: int, device: int) -> None:
    if all(not number or (device, number) in _library_streams for number in (stream, other)):
        return
    verb, earlier = "written" if writes else "read", "writing" if wrote else "reading"
    related = _location(other_site, f"{_stream(other)} is {earlier} it here")
    records.write_finding(
        Finding(
            "stream-race",
            "warning",
            f"A tensor on cuda:{device} is {verb} on {_stream(stream)} while {_stream(other)} may still be "
            f"{earlier} it. Nothing makes one wait for the other.",
            cause=_location(site),
            related=(related,) if related else (),
            fix="Before this line, make its stream wait for the other: "
            + ("stream.wait_stream(other)." if stream else "torch.cuda.current_stream().wait_stream(stream)."),
        )
    )


def _early_read(site: int, copy_site: int) -> None:
    read = _location(site, "it is read here")
    records.write_finding(
        Finding(
            "unsynchronized-copy",
            "warning",
            "A non-blocking copy to the host is read before anything waits for it, so on a GPU it may hold old values.",
            cause=_location(copy_site),
            related=(read,) if read else (),
            fix="Drop non_blocking=True, or call torch.cuda.synchronize() between the copy and the read.",
        )
    )


def _reused_early(made: int, home: int, use: int, user: int, reuse: int, device: int) -> None:
    if (device, home) in _library_streams or (device, user) in _library_streams:
        return
    cause = _location(made)
    related = (_location(use, f"{_stream(user)} uses it here"), _location(reuse, "this tensor can get its memory"))
    records.write_finding(
        Finding(
            "missing-record-stream",
            "warning",
            f"A tensor that was allocated on {_stream(home)} is freed while {_stream(user)} may still be using it. "
            f"The allocator can give its memory to the next tensor of {_stream(home)}, which then overwrites it.",
            cause=cause,
            related=tuple(each for each in related if each and (not cause or each.line != cause.line)),
            fix="Call tensor.record_stream(stream) with the stream that uses the tensor.",
        )
    )


def _source_overwritten(copy_site: int) -> None:
    site = site_at(copy_site)
    assert site is not None
    text = "".join(linecache.getlines(site.file)[site.line - 1 : site.end_line or site.line])
    if not _ASKS_FOR_COPY.search(text):
        return  # a library stages its own tensors, and no line of the user's could wait for them
    records.write_finding(
        Finding(
            "pinned-source-overwritten",
            "warning",
            "A pinned tensor is changed before anything has waited for its non-blocking copy to the GPU. The copy "
            "reads its source when the stream gets there, so the GPU may get the new values, or some of each.",
            cause=site.location(),
            fix="Record an event after the copy and call its synchronize() before the buffer is filled again, "
            "or take a new pinned tensor each time.",
        )
    )


def install() -> None:
    core.answers("reused_early")(_reused_early)
    core.answers("source_overwritten")(_source_overwritten)
    streams.creation_listeners.append(_note_new_stream)
    core.answers("stream_race")(_stream_race)
    core.answers("early_read")(_early_read)
