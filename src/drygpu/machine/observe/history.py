"""Where the user's code built, changed and moved each module, optimizer and loader. Kept beside the objects."""

from __future__ import annotations

import itertools
import weakref
from types import FrameType
from typing import Any

from torch import nn

from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Assignment, History
from drygpu.usercode import is_package_file, is_user_file

_CALLERS = 4  # enough to get out of the helpers and builders around a constructor
_clock = itertools.count(1)


# By id, since a module may define equality and be unhashable.
_histories: dict[int, tuple[weakref.ref[Any], History]] = {}


def find(subject: object) -> History | None:
    known = _histories.get(id(subject))
    return known[1] if known else None


def made_at(subject: object) -> Site | None:
    """The user's line that built the object."""
    known = find(subject)
    return next(iter(known.made), None) if known else None


def of(subject: object, frame: FrameType) -> History:
    """The object's history, begun now if it has none."""
    key = id(subject)
    if key not in _histories:
        reference = weakref.ref(subject, lambda _, table=_histories: table.pop(key, None))  # type: ignore[misc]
        _histories[key] = (reference, History(_makers(subject, frame)))
    return _histories[key][1]


def living(kind: type, after: object = None) -> list[Any]:
    """The objects of a kind that have a history, oldest first; if `after` is given, those that are newer than it."""
    keys = list(_histories)
    subjects = map(subject, keys if after is None else keys[keys.index(id(after)) :])
    return [each for each in subjects if issubclass(type(each), kind)]


def outermost_modules() -> list[nn.Module]:
    """The modules that no other one holds, oldest first. One whose constructor has not got far may lack its tables."""
    modules = living(nn.Module)
    children = {id(child) for module in modules for child in (vars(module).get("_modules") or {}).values()}
    return [module for module in modules if id(module) not in children]


def subject(key: int) -> Any:
    known = _histories.get(key)
    return known[0]() if known else None


def user_site(frame: FrameType | None) -> Site | None:
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def now(frame: FrameType) -> Assignment:
    inside = None
    caller: FrameType | None = frame
    while caller is not None and not is_user_file(file := caller.f_code.co_filename):
        inside = inside or (Site(file, caller.f_lineno) if is_package_file(file) else None)
        caller = caller.f_back
    return Assignment(user_site(caller), next(_clock), inside)


def _makers(subject: object, frame: FrameType | None) -> list[Site]:
    """The user's lines that are building the object, outside its own constructors."""
    constructors = {getattr(vars(base).get("__init__"), "__code__", None) for base in type(subject).__mro__}
    sites: list[Site] = []
    constructing = False
    while frame is not None and len(sites) < _CALLERS:
        if frame.f_code in constructors and not sites:
            constructing = True
        elif is_user_file(frame.f_code.co_filename):
            sites.append(Site(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return sites if constructing else []  # a copy or an unpickled object is first seen long after it was made
