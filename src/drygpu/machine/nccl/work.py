"""The Work that a call returns.

torch's C++ holds on to these (DDP, functional collectives), which a Python subclass would not survive. So each is
a plain Work over a finished future, as NCCL's future is finished at once, and only Python's methods are replaced.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from drygpu.machine import patch


class Behaviour(Protocol):
    """`original` is the Work's own method. A behaviour may also have methods that are named in `_OPTIONAL`."""

    def wait(self, original: Callable[..., bool], timeout: timedelta | None) -> bool: ...

    def is_completed(self, original: Callable[[], bool]) -> bool: ...

    def escapes(self) -> None:
        """Called when the program waits in a way that drygpu cannot follow, such as through the future."""


_ESCAPES = ("get_future", "get_future_result", "synchronize", "block_current_stream", "_register_work")
_OPTIONAL = ("exception", "is_success", "get_future_result")

_behaviours: weakref.WeakKeyDictionary[Any, Behaviour] = weakref.WeakKeyDictionary()
_latest = threading.local()


def finished(result: list[torch.Tensor], behaviour: Behaviour) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return adopt(_create_work_from_future(future), behaviour)


def adopt(work: Any, behaviour: Behaviour) -> Any:
    _behaviours[work] = behaviour
    _latest.work = work  # the dispatcher returns the same Python object only if that is still alive
    return work


def install() -> None:
    plain_wait, plain_is_completed = dist.Work.wait, dist.Work.is_completed

    def behaviour_of(work: Any) -> Behaviour | None:
        if getattr(_latest, "work", None) is work:
            del _latest.work
        return _behaviours.get(work) if type(work) is dist.Work else None

    @functools.wraps(plain_wait)
    def wait(self: Any, timeout: timedelta = timedelta(0)) -> bool:
        if behaviour := behaviour_of(self):
            return behaviour.wait(functools.partial(plain_wait, self, timeout), timeout or None)
        return plain_wait(self, timeout)

    @functools.wraps(plain_is_completed)
    def is_completed(self: Any) -> bool:
        if behaviour := behaviour_of(self):
            return behaviour.is_completed(functools.partial(plain_is_completed, self))
        return plain_is_completed(self)

    def following(name: str, plain: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
        @functools.wraps(plain)
        def method(*arguments: Any) -> Any:
            if behaviour := behaviour_of(arguments[position]):
                if name in _OPTIONAL and hasattr(behaviour, name):
                    return getattr(behaviour, name)()
                if name in _ESCAPES:
                    behaviour.escapes()
            return plain(*arguments)

        return method

    patch.replace(dist.Work, wait=wait, is_completed=is_completed)
    for name in {*_ESCAPES, *_OPTIONAL} - {"_register_work"}:
        patch.wrap(dist.Work, name, functools.partial(following, name))
    patch.wrap(torch._C._distributed_c10d, "_register_work", functools.partial(following, "_register_work", position=1))
