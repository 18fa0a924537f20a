"""An exception as a `failure` record. `drygpu.diagnose.failure` documents the fields."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import json
import os
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import core
from drygpu.machine.observe import history, operators, sources
from drygpu.machine.observe.heap import Heap
from drygpu.usercode import frames_from, is_user_file

_MAX_ERRORS = 5
_MAX_FRAMES = 200
_MAX_MESSAGE = 40_000
_MAX_GLOBAL_FILES = 60
_LIBRARY_DEPTH = 4
_RAISE = dis.opmap["RAISE_VARARGS"]

Step = tuple[FrameType, int, int]  # a frame, with the line and the instruction that it had reached


def take(exception: BaseException) -> dict[str, Any]:
    heap = Heap()
    chain = _chain(exception)
    stacks = [steps(error) for error in chain]
    errors = [_error(error, stack, heap) for error, stack in zip(chain, stacks, strict=True)]
    for described in errors:
        described["frames"] += _frames_being_compiled(exception)
    heap.finish()
    modules = [heap.add(module) for module in _root_modules()]
    running = [frame for stack in stacks for frame, _, _ in reversed(stack) if is_user_file(frame.f_code.co_filename)]
    spaces = {frame.f_code.co_filename: frame.f_globals for frame in running}
    spaces |= {
        file: names
        for file, names in itertools.islice(sources.user_modules().items(), _MAX_GLOBAL_FILES)
        if file not in spaces
    }
    names = {file: heap.add_names(list(space.items())) for file, space in spaces.items()}
    heap.finish()
    out_of_memory = any(isinstance(error, torch.OutOfMemoryError) for error in chain)
    if out_of_memory:
        heap.weigh_graphs()
    taken = {
        "errors": errors,
        "objects": heap.objects,
        "globals": names,
        "modules": modules,
        "sources": sources.texts([*spaces, *_files_in(heap)], [frame.f_code for frame in running]),
        **_machine(out_of_memory),
    }
    return json.loads(json.dumps(taken, default=str))


def text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # the program's own `__str__`
        return ""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]}\n...\n{message[-half:]}"


def _headline(error: BaseException) -> str:
    return text(error).strip().partition("\n")[0] or type(error).__name__


def steps(error: BaseException) -> list[Step]:
    """The traceback, after the callers of the frame that caught the error."""
    found, link = [], error.__traceback__
    if link is not None:
        found = [(frame, frame.f_lineno, frame.f_lasti) for frame in reversed(frames_from(link.tb_frame.f_back))]
    while link is not None:
        if found and found[-1][0] is link.tb_frame:  # raised again in the same frame: the first place counts
            found.pop()
        found.append((link.tb_frame, link.tb_lineno, link.tb_lasti))
        link = link.tb_next
    return found[-_MAX_FRAMES:]


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and len(chain) < _MAX_ERRORS and not any(error is seen for seen in chain):
        chain.append(error)
        error = _wrapped(error)
    return chain


def _wrapped(error: BaseException) -> BaseException | None:
    """The error that this one only passes on. One that was being handled when something else broke is not."""
    if type(error).__name__.endswith("ExceptionGroup"):
        return next(iter(getattr(error, "exceptions", ())), None)
    handled = error.__context__
    if error.__cause__ is not None or handled is None or handled.__traceback__ is None or not (stack := steps(error)):
        return error.__cause__
    frame, _, instruction = stack[-1]
    raised = frame is handled.__traceback__.tb_frame and frame.f_code.co_code[instruction] == _RAISE
    repeated = _headline(handled) in text(error) or "due to a previous error" in text(error)
    return handled if raised or repeated else None


def _frames_being_compiled(error: BaseException) -> list[dict[str, Any]]:
    """torch.compile meets an error while it reads the user's functions, so they are in no traceback."""
    return [
        {"file": each.filename, "line": each.lineno, "span": None, "function": each.name, "user": True, "locals": {}}
        for each in vars(error).get("real_stack") or ()
        if is_user_file(each.filename)
    ]


def _error(error: BaseException, stack: list[Step], heap: Heap) -> dict[str, Any]:
    frames = [_frame(*step, heap) for step in reversed(stack)]
    site = next(((frame["file"], frame["line"]) for frame in frames if frame["user"]), None)
    message, operator = text(error), None
    if failed := operators.behind(message, site):
        operator = {name: failed[name] for name in ("name", "message", "device_assert", "site")}
        operator["operands"] = [(name, heap.add_facts(facts)) for name, facts in failed["operands"]]
    rule = inspect.getattr_static(error, "drygpu_rule", None)
    return {
        "type": type(error).__name__,
        "message": message,
        "frames": frames[::-1],
        "operator": operator,
        "rule": rule,
    }


def _frame(frame: FrameType, line: int, instruction: int, heap: Heap) -> dict[str, Any]:
    code = frame.f_code
    user = is_user_file(code.co_filename)
    span = None
    if user and hasattr(code, "co_positions") and instruction >= 0:
        first, last, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
        span = None if None in (first, last, column, end_column) else [first, column, last, end_column]
    own = _locals(frame) if code.co_flags & inspect.CO_OPTIMIZED else []
    names = heap.add_names(own) if user else heap.add_names(own, _LIBRARY_DEPTH)
    return {
        "file": code.co_filename,
        "line": line or code.co_firstlineno,
        "span": span,
        "function": code.co_name,
        "user": user,
        "locals": names,
    }


def _locals(frame: FrameType) -> list[tuple[str, Any]]:
    table = frame.f_locals
    found = list(table.items())
    # Before Python 3.13 the frame keeps this copy, and with it every tensor that a running function later drops.
    # Three references (the frame's, ours, the argument) mean that neither locals() nor a debugger is using it.
    if type(table) is dict and sys.getrefcount(table) == 3 and sys.gettrace() is None:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            table.pop(name, None)
    return found


def _root_modules() -> list[nn.Module]:
    modules = history.living(nn.Module)
    children = {id(child) for module in modules for child in _children(module)}
    return [module for module in modules if id(module) not in children][-64:]


def _children(module: nn.Module) -> list[Any]:
    table = module.__dict__.get("_modules")
    return list(table.values()) if isinstance(table, dict) else []


def _files_in(heap: Heap) -> list[str]:
    """The files that made something, which need not be imported under their own name."""
    sites = [facts.get("origin") for facts in heap.objects]
    sites += [site for facts in heap.objects for site in facts.get("history", {}).get("made", ())]
    return [site[0] for site in sites if site]


def _machine(out_of_memory: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"gpus": 0, "device": None, "visible": os.environ.get("CUDA_VISIBLE_DEVICES"), "memory": []}
    with contextlib.suppress(RuntimeError):  # CUDA cannot be used, as after a fork
        facts["gpus"] = core.device_count()
        if torch.cuda.is_initialized():
            facts["device"] = torch.cuda.current_device()
        for device in range(facts["gpus"] if out_of_memory else 0):
            for site, size, blocks in core.memory_by_site(device)[:1000]:
                place = site and [site.file, site.line]
                facts["memory"].append({"device": device, "site": place, "bytes": size, "blocks": blocks})
    return facts
