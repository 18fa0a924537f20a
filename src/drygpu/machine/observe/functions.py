"""Which of the user's functions have run. Python knows that already, so nothing is traced while the program runs."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from drygpu import idioms
from drygpu.machine import patch
from drygpu.machine.observe import sources
from drygpu.machine.start import lifetime
from drygpu.protocol import records
from drygpu.protocol.events import Functions
from drygpu.usercode import frames_from, is_user_file

_TOOLS = (4, 3)  # the ids of `sys.monitoring` that Python assigns to nobody

_ran: set[tuple[str, int]] = set()  # by file and first line
_monitored = False


def install() -> None:
    global _monitored
    monitoring = getattr(sys, "monitoring", None)
    if monitoring and (tool := next((each for each in _TOOLS if monitoring.get_tool(each) is None), None)):

        def started(code: CodeType, offset: int) -> object:
            _mark(code)
            return monitoring.DISABLE

        monitoring.use_tool_id(tool, "drygpu")
        monitoring.register_callback(tool, monitoring.events.PY_START, started)
        monitoring.set_events(tool, monitoring.events.PY_START)
        _monitored = True
    elif monitoring:
        return
    else:
        _entry_test()  # not at exit, where its `exec` would make Python forget to die of Ctrl-C
    for frame in frames_from(sys._getframe()):  # those that are importing torch
        _mark(frame.f_code)
    # torch.compile and TorchScript run a translation of a function, and never the function itself.
    patch.when_imported("torch._dynamo.symbolic_convert", _watch_dynamo)
    patch.when_imported("torch.jit.frontend", lambda module: patch.observe(module, "parse_def", before=_scripting))
    atexit.register(report)
    lifetime.exit_listeners.append(lambda status, at_once: report() if at_once else None)


def report() -> None:
    with records.guard("listing the functions that have run"):
        codes = {code for space in sources.user_modules().values() for code in _codes_of_module(space)}
        running = {frame.f_code for top in sys._current_frames().values() for frame in frames_from(top)}
        known = {(code.co_filename, code.co_firstlineno): code for code in codes}
        ran = {key for key, code in known.items() if key in _ran or code in running or _was_entered(code)}
        # The launcher parses each file that is named, so the unused parts of a large package are thinned out here.
        in_use = {file for file, _ in ran}
        idle = (key for key in known.keys() - ran if key[0] in in_use or _may_use_devices(known[key]))
        records.write(Functions(tuple(ran), tuple(idle)))


def _may_use_devices(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return (
        not idioms.DEVICE_WORK.isdisjoint(code.co_names) or "load" in code.co_names or any(map(_may_use_devices, inner))
    )


def _mark(code: CodeType) -> None:
    if is_user_file(code.co_filename):
        _ran.add((code.co_filename, code.co_firstlineno))


def _watch_dynamo(module: Any) -> None:
    def translating(caller: FrameType, result: None, translator: Any, *arguments: Any, **keywords: Any) -> None:
        _mark(translator.f_code)

    patch.observe(module.InstructionTranslatorBase, "__init__", after=translating)


def _scripting(caller: FrameType, function: Any) -> None:
    if code := getattr(inspect.unwrap(function), "__code__", None):
        _mark(code)


def _codes_of_module(space: dict[str, Any]) -> Iterator[CodeType]:
    """The code of its functions, also in its classes and behind decorators."""
    seen: dict[int, object] = {}
    waiting = list(space.values())
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if kind is CodeType and is_user_file(value.co_filename):
            yield value
            waiting += value.co_consts
        elif kind is FunctionType:
            waiting += [value.__code__, value.__dict__.get("__wrapped__"), *gc.get_referents(*value.__closure__ or ())]
        elif kind in (staticmethod, classmethod, property):
            waiting += gc.get_referents(value)
        elif issubclass(kind, type) and vars(value).get("__module__") == space.get("__name__"):
            waiting += vars(value).values()


def _was_entered(code: CodeType) -> bool:
    return not _monitored and _entry_test()(code)


@functools.cache
def _entry_test() -> Callable[[CodeType], bool]:
    """Python 3.10 and 3.11 count a code object's first calls in a field of it. A trial call shows which field."""
    space: dict[str, Any] = {}
    exec("def trial(): pass", space)
    size = CodeType.__basicsize__
    before = ctypes.string_at(id(space["trial"].__code__), size)
    space["trial"]()
    after = ctypes.string_at(id(space["trial"].__code__), size)
    changed = [offset for offset in range(object.__basicsize__, size) if before[offset] != after[offset]]
    if not changed:  # then no function is said not to have run
        return lambda code: True
    return lambda code: any(ctypes.string_at(id(code) + offset, 1)[0] != before[offset] for offset in changed)
