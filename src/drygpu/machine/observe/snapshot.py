"""An exception, its frames and all that they reach, as a `Snapshot`."""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import os
from types import FrameType
from typing import Any

import torch

from drygpu.machine import core
from drygpu.machine.frames import allocating_lines
from drygpu.machine.observe import history, operators, sources, switches
from drygpu.machine.observe.heap import Heap
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Error, Frame, Held, Kernel, Snapshot
from drygpu.usercode import frames_from, is_package_file, is_user_file, variables_of

# These limits keep a snapshot small. Each is far beyond what a cause has needed.
_MAX_ERRORS = 5
_MAX_FRAMES = 200
_MAX_MESSAGE = 40_000
_MAX_GLOBAL_FILES = 60
_MAX_MODELS = 64
_LIBRARY_DEPTH = 4
_RAISE = dis.opmap["RAISE_VARARGS"]

Step = tuple[FrameType, int, int]  # a frame, with the line and the instruction that it had reached


def take(exception: BaseException) -> Snapshot:
    heap = Heap()
    chain = _chain(exception)
    stacks = [steps(error) for error in chain]
    errors = [_error(error, stack, heap) for error, stack in zip(chain, stacks, strict=True)]
    for described in errors:
        described.frames.extend(_frames_being_compiled(exception))
    heap.finish()
    modules = [heap.add(module) for module in history.outermost_modules()[-_MAX_MODELS:]]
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
    texts = sources.texts([*spaces, *_files_in(heap)], [frame.f_code for frame in running])
    taken = Snapshot(errors, heap.objects, names, modules, texts, visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
    taken.switches, taken.allocating = dict(switches.lines), sorted(allocating_lines())
    with contextlib.suppress(RuntimeError):  # CUDA cannot be used, as after a fork
        taken.gpus = core.peek_device_count()
        taken.device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        for device in range(taken.gpus if out_of_memory else 0):
            for site, size, blocks in core.memory_by_site(device):
                taken.memory.append(Held(device, site.whole_line if site else None, size, blocks))
    return taken


def text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # the program's own `__str__`
        return ""
    half = _MAX_MESSAGE // 2
    return message if len(message) <= _MAX_MESSAGE else f"{message[:half]}\n...\n{message[-half:]}"


def first_line(error: BaseException) -> str:
    return text(error).strip().partition("\n")[0]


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
    message = text(error)
    repeated = (first_line(handled) or type(handled).__name__) in message or "due to a previous error" in message
    return handled if raised or repeated else None


def _frames_being_compiled(error: BaseException) -> list[Frame]:
    """torch.compile meets an error while it reads the user's functions, so they are in no traceback."""
    return [
        Frame(Site(each.filename, each.lineno), each.lineno, each.name, True, {})
        for each in vars(error).get("real_stack") or ()
        if is_user_file(each.filename)
    ]


def _error(error: BaseException, stack: list[Step], heap: Heap) -> Error:
    frames = [_frame(*step, heap) for step in reversed(stack)]
    site = next((Site(frame.site.file, frame.line) for frame in frames if frame.user), None)
    message, kernel = text(error), None
    if failed := operators.behind(message, site):
        operands = [(name, heap.add_facts(facts)) for name, facts in failed.operands]
        kernel = Kernel(failed.name, failed.message, operands, failed.site)
    rule = inspect.getattr_static(error, "drygpu_rule", None) or (failed.rule if failed else None)
    return Error(type(error).__name__, message, frames[::-1], kernel, rule)


def _frame(frame: FrameType, line: int, instruction: int, heap: Heap) -> Frame:
    code = frame.f_code
    user, line = is_user_file(code.co_filename), line or code.co_firstlineno
    site, package = Site(code.co_filename, line), is_package_file(code.co_filename)
    if (user or package) and hasattr(code, "co_positions") and instruction >= 0:
        first: Any
        first, last, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
        site = site if None in (first, last, column, end_column) else Site(site.file, first, column, last, end_column)
    own = list(variables_of(frame).items()) if code.co_flags & inspect.CO_OPTIMIZED else []
    names = heap.add_names(own) if user else heap.add_names(own, _LIBRARY_DEPTH)
    return Frame(site, line, code.co_name, user, names, package)


def _files_in(heap: Heap) -> list[str]:
    """The files that made something, which need not be imported under their own name."""
    return [site.file for facts in heap.objects for site in (facts.origin, *facts.history.made) if site]
