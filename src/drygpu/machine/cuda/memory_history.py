"""`_record_memory_history` and `_snapshot`, in the form that torch's memory viewer reads."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from drygpu import usercode
from drygpu.machine import core, patch
from drygpu.machine.cuda import allocator_settings

# By the numbers of `HistoryEntry::Action` in csrc/ledger.cpp. No stream is ever behind, so a free completes at once.
_ACTIONS = (
    ("alloc",),
    ("free_requested", "free_completed"),
    ("segment_alloc",),
    ("segment_free",),
    ("segment_map",),
    ("segment_unmap",),
    ("oom",),
)
_DEFAULT_POOL = (0, 0)

_Frames = tuple[tuple[str, int, str], ...]
_stacks: dict[_Frames, int] = {(): 0}
_recording = False
_skipped: Sequence[str] = ()
_observers: list[Callable[[int, int, int, int], None]] = []
out_of_memory_listeners: list[Callable[[], None]] = []


class _Extent(NamedTuple):
    starts_segment: int
    stream: int
    small: int
    expandable: int
    address: int
    size: int
    requested: int  # 0 if it is free
    stack: int


def install() -> None:
    patch.replace(
        torch._C,
        _cuda_memorySnapshot=_snapshot,
        _cuda_record_memory_history=_record,
        _cuda_record_memory_history_legacy=_record_legacy,
        _cuda_attach_out_of_memory_observer=lambda observer: _observers.append(observer),
        _cuda_isHistoryEnabled=lambda: _recording,
    )


def _record(enabled: str | None, context: str | None, stacks: str, most: int, clear: bool = False, *rest: Any) -> None:
    global _recording, _skipped
    if enabled not in (None, "state", "all"):
        raise RuntimeError("expected state to be 'state', 'all', or None")
    _recording = enabled is not None
    if _recording:
        _skipped = rest[2] if len(rest) > 2 else ()  # torch's `skip_actions`, which older releases do not pass
    core.native.keep_history(most if enabled == "all" else int(_recording), _recording and context is not None, clear)


def _record_legacy(enabled: bool, with_context: bool, most: int, *rest: Any) -> None:
    _record("all" if enabled else None, "all" if with_context else None, "python", most, *rest[2:])


@core.answers("allocation_stack")
def _allocation_stack() -> int:
    """The number of the present stack in `_stacks`. Its three innermost frames are drygpu's, and are left out."""
    frames = ((each.f_code, each.f_lineno) for each in usercode.frames_from(sys._getframe())[3:])
    return _stacks.setdefault(tuple((code.co_filename, line, code.co_name) for code, line in frames), len(_stacks))


@core.answers("out_of_memory")
def _out_of_memory(device: int, size: int) -> None:
    for listener in out_of_memory_listeners:
        listener()
    for observer in _observers:
        observer(device, size, torch.cuda.get_device_properties(device).total_memory, core.native.free_memory(device))


def _snapshot(*arguments: Any) -> dict[str, Any]:
    stacks = [[{"filename": file, "line": line, "name": name} for file, line, name in each] for each in list(_stacks)]
    devices = range(core.device_count())
    return {
        "segments": [segment for device in devices for segment in _segments(device, stacks)],
        "device_traces": [_traces(device, stacks) for device in devices],
        "allocator_settings": {"expandable_segments": allocator_settings.chosen.get("expandable_segments") == "True"},
        "external_annotations": [],
    }


def _segments(device: int, stacks: Sequence[object]) -> list[dict[str, Any]]:
    pieces: list[list[_Extent]] = []
    for extent in map(_Extent._make, core.rows(core.native.extents, device, len(_Extent._fields))):
        pieces += [[]] * extent.starts_segment
        pieces[-1].append(extent)
    return [_segment(device, extents, stacks) for extents in sorted(pieces, key=lambda extents: extents[0].address)]


def _segment(device: int, extents: Sequence[_Extent], stacks: Sequence[object]) -> dict[str, Any]:
    used = sum(extent.size for extent in extents if extent.requested)
    blocks = [
        {
            "address": extent.address,
            "size": extent.size,
            "requested_size": extent.requested,
            "state": "active_allocated" if extent.requested else "inactive",
            "frames": stacks[extent.stack],
        }
        for extent in extents
    ]
    return {
        "device": device,
        "address": extents[0].address,
        "total_size": sum(extent.size for extent in extents),
        "allocated_size": used,
        "active_size": used,
        "requested_size": sum(extent.requested for extent in extents),
        "stream": extents[0].stream,
        "segment_type": "small" if extents[0].small else "large",
        "segment_pool_id": _DEFAULT_POOL,
        "is_expandable": bool(extents[0].expandable),
        "frames": [],
        "blocks": blocks,
    }


def _traces(device: int, stacks: Sequence[object]) -> list[dict[str, Any]]:
    return [
        {"action": name, "size": size, "stream": stream, "time_us": time, "frames": stacks[stack]}
        | ({"device_free": core.native.free_memory(device)} if name == "oom" else {"addr": address})
        | {"pool_id": _DEFAULT_POOL, "compile_context": "N/A", "user_metadata": ""}
        for action, address, size, stream, time, stack in core.rows(core.native.traces, device, 6)
        for name in _ACTIONS[action]
        if name not in _skipped
    ]
