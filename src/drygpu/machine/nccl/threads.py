"""Decides whether a rank with one blocked thread is stuck, or another thread might still make the awaited call.

A thread can only run code that it can reach from its frames. So this follows the live objects from there, through
the names that the reached code uses, and looks for torch.distributed. Any doubt counts as communicating.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Container, Iterable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from drygpu.usercode import frames_from, is_user_file, variables_of

_DISTRIBUTED = ("torch.distributed", "torch._C._distributed", "torch.nn.parallel.distributed")
_QUERIES = {"get_rank", "get_world_size", "get_backend", "is_initialized", "is_available"}
# Python, logging and nn.Module call these without the code naming them.
_IMPLICIT = {"forward", "__call__", "__init__", "__iter__", "__next__", "__getitem__", "__enter__", "__exit__"}
_IMPLICIT |= {"_modules", "_forward_hooks", "_forward_pre_hooks", "__wrapped__", "__getattr__", "emit"}
# With these, code can run what it does not name: any text, or the hooks that DDP and FSDP put on gradients.
_RUN_UNNAMED_CODE = {"eval", "exec", "backward"}
_PLAIN = (str, bytes, int, float, bool, type(None))
_MOST_ITEMS = 512  # a longer container is data, and its first items show what it holds
_MOST_OBJECTS = 50_000  # following so many takes about a tenth of a second


def others_could_post(waiting: Container[int], posters: Container[int], *, for_backward: bool) -> bool:
    """`for_backward`: an autograd thread is among the waiting, and so, in effect, is whoever called backward."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # a frame that holds itself is a cycle, and keeps its callers' tensors alive
    for thread, top in tops.items():
        running = top.f_code.co_name
        if thread in waiting or running == "_shutdown" or (for_backward and running == "_engine_run_backward"):
            continue
        is_idle_worker = running == "_worker" and top.f_code.co_filename.endswith("futures/thread.py")
        if thread == threading.main_thread().ident or (thread in posters and not is_idle_worker):
            return True
        if _Reach().communicates(frames_from(top)):
            return True
    return False


class _Reach:
    def __init__(self) -> None:
        self._names = set(_IMPLICIT)  # the attributes that the reached code may ask of any object
        self._tables: list[Any] = []  # the attributes of the reached modules, classes and objects
        self._seen: dict[int, object] = {}
        self._pending: list[object] = []
        self._found = self._uses_getattr = self._has_distributed = False

    def communicates(self, frames: Iterable[FrameType]) -> bool:
        for frame in frames:
            module = str(frame.f_globals.get("__name__"))
            self._found |= module.startswith(_DISTRIBUTED)
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function, and not a module's body
                self._add(variables_of(frame).values())
            if not _is_plumbing(module):
                self._read(frame.f_code, frame.f_globals)
        while self._pending and not self._found:
            while self._pending and not self._found:
                self._follow(self._pending.pop())
                self._found |= len(self._seen) > _MOST_OBJECTS
            for table in self._tables:
                self._add(table[name] for name in self._names.intersection(list(table)) if name in table)
        return self._found or (self._uses_getattr and self._has_distributed)

    def _add(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._pending.append(value)

    def _read(self, code: CodeType, space: dict[str, Any]) -> None:
        if is_user_file(code.co_filename) or "torch" in space:
            self._found |= not _RUN_UNNAMED_CODE.isdisjoint(code.co_names)
            self._uses_getattr |= "getattr" in code.co_names
        self._names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        self._add(table[name] for table in (space, sys.modules) for name in code.co_names if name in table)
        for inner in code.co_consts:
            if type(inner) is CodeType:
                self._read(inner, space)

    def _follow(self, value: Any) -> None:
        """None of the program's code runs here: objects are read through their dictionaries alone."""
        kind = type(value)
        if kind is FunctionType:
            self._follow_function(value)
        elif kind is MethodType:
            self._add((value.__func__, value.__self__))
        elif issubclass(kind, ModuleType):
            table = object.__getattribute__(value, "__dict__")
            name = str(table.get("__name__"))
            self._has_distributed |= name.startswith(_DISTRIBUTED)
            if value is logging or name.partition(".")[0] not in sys.stdlib_module_names:
                self._tables.append(table)
        elif issubclass(kind, type):
            self._found |= _module_of(value).startswith(_DISTRIBUTED)
            self._tables += [vars(base) for base in type.mro(value) if not _is_plumbing(_module_of(base))]
        else:
            self._follow_object(value)

    def _follow_function(self, function: FunctionType) -> None:
        module = str(function.__globals__.get("__name__"))
        self._found |= module.startswith(_DISTRIBUTED) and function.__name__ not in _QUERIES
        if module == "logging":  # its functions find their logger themselves
            self._add([logging.root, *(_loggers_outside_torch() if function is logging.getLogger else ())])
        if function.__name__ not in _QUERIES or not module.startswith(_DISTRIBUTED):
            self._add((*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__))
            if not _is_plumbing(module):
                self._read(function.__code__, function.__globals__)

    def _follow_object(self, value: Any) -> None:
        kind = type(value)
        self._add([kind])
        if issubclass(kind, threading.Thread):  # torch.distributed has an excepthook, which only prints
            hook = vars(value).get("_invoke_excepthook")
            self._seen[id(hook)] = hook
        if kind in (weakref.ref, weakref.WeakMethod):
            self._add([value()])
        elif kind is FrameType or issubclass(kind, BaseException):
            return  # they hold whole namespaces, and nothing is called through them
        elif kind is logging.Manager:
            return  # it lists every logger, and a message goes only to the handlers of its own and of its parents
        elif _module_of(kind).partition(".")[0] in sys.stdlib_module_names or not kind.__dictoffset__:
            # A container, a queue, a timer or a partial may hand on anything that it holds.
            self._add(itertools.islice(gc.get_referents(value), _MOST_ITEMS))
        else:
            self._tables.append(object.__getattribute__(value, "__dict__"))
            if issubclass(kind, list | dict | tuple | threading.Thread):
                self._add(itertools.islice(gc.get_referents(value), _MOST_ITEMS))


def _loggers_outside_torch() -> list[object]:
    loggers = logging.root.manager.loggerDict.copy()
    return [each for name, each in loggers.items() if name.partition(".")[0] != "torch"]


def _module_of(kind: type) -> str:
    return str(getattr(kind, "__module__", None))


def _is_plumbing(module: str) -> bool:
    """Whether a module communicates only through what it is handed. Callers test for torch.distributed first."""
    package = module.partition(".")[0]
    return package in ("torch", "drygpu", "numpy") or (package in sys.stdlib_module_names and package != "__main__")
