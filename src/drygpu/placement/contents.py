"""Reading and writing what an object holds, as Python stores it.

Nearly every object is a built-in container, or a bare `object`, with attributes added. Working at that level runs none
of the class's own code, so frozen classes and those with their own `__getattr__` or `__getstate__` need no special
case. `copy.copy` and `copy.deepcopy` fail on many of them, or drop attributes.
"""

from __future__ import annotations

import enum
import functools
import gc
import io
import logging
import queue
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

Part = tuple[str, Any]  # where an object is, such as `obj['x'].mask`, and the object

DICTS = (dict, OrderedDict, defaultdict)
COLLECTIONS = (list, deque, set)
IMMUTABLE = (tuple, frozenset, types.MappingProxyType)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device})

_IMMUTABLE_TYPE_FLAG = 1 << 8  # set on the types that Python defines in C
# These are not searched: they refer to the whole program, and hold no batch or weights of their own.
_MACHINERY = (type, types.ModuleType, types.FrameType, logging.Logger, logging.Handler, threading.Thread, io.IOBase)
_TORCH_MACHINERY = ("torch._", "torch.distributed.", "torch.export.", "torch.fx.graph", "torch.fx.node", "torch.jit.")
# These are neither copied nor changed: other threads and processes use them, or they are compared by identity.
_SHARED = (Dataset, DataLoader, queue.Queue, queue.SimpleQueue, enum.Enum)
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


def is_a(obj: Any, classes: Any) -> bool:
    """Like `isinstance`, which would ask a proxy for its `__class__` and so run its code."""
    return issubclass(type(obj), classes)


def is_machinery(cls: type) -> bool:
    is_data = issubclass(cls, (torch.Tensor, nn.Module, torch.optim.Optimizer, tuple))
    return issubclass(cls, _MACHINERY) or (str(cls.__module__).startswith(_TORCH_MACHINERY) and not is_data)


def storage(obj: Any) -> Any:
    """The built-in type in which `obj` keeps its contents, or None if they cannot or must not be changed."""
    return _storage_of_class(type(obj))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _storage_of_class(cls: Any) -> Any:
    if issubclass(cls, _SHARED) or is_machinery(cls):
        return None
    while not (cls.__flags__ & _IMMUTABLE_TYPE_FLAG or isinstance(vars(cls).get("__new__"), types.BuiltinMethodType)):
        cls = cls.__base__
    if issubclass(cls, tuple) and hasattr(cls, "n_fields"):  # what `torch.max` returns, for example
        return tuple
    return cls if cls in (object, types.SimpleNamespace, *DICTS, *COLLECTIONS, *IMMUTABLE) else None


def items(obj: Any) -> list[tuple[Any, Any]]:
    """The entries of a container, each with its key or position."""
    base = storage(obj)
    if base in DICTS:
        return list(base.items(obj))
    if base is types.MappingProxyType:
        return list(enumerate(gc.get_referents(obj)))  # the mapping that it shows
    return list(enumerate(base.__iter__(obj))) if base in COLLECTIONS or base in IMMUTABLE else []


def set_items(obj: Any, entries: list[tuple[Any, Any]]) -> None:
    base = storage(obj)
    if base in COLLECTIONS:
        base.clear(obj)
        (base.update if base is set else base.extend)(obj, [value for _, value in entries])
    else:
        for key, value in entries:
            base.__setitem__(obj, key, value)


def attributes(obj: Any) -> dict[str, Any]:
    """The slots of an object and its `__dict__`, which is a container of its own: other names may refer to it."""
    if is_a(obj, torch.jit.ScriptModule):  # whose methods lead to the module that it was made from
        return {}
    if is_a(obj, nn.Module):
        return {name: value for name, value in vars(obj).items() if name not in _MODULE_BOOKKEEPING}
    if is_a(obj, torch.optim.Optimizer):
        return {name: value for name, value in vars(obj).items() if not _is_optimizer_bookkeeping(name)}
    found = {}
    for name in _attribute_names(type(obj)):  # type: ignore[arg-type]
        try:
            found[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue  # an empty slot
    return found


def _is_optimizer_bookkeeping(name: str) -> bool:
    return name in ("state", "param_groups", "defaults", "step") or name.startswith("_optimizer_")


@functools.lru_cache(maxsize=1024)
def _attribute_names(cls: type) -> list[str]:
    with_slots = [base for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    members = [member for base in with_slots for member in vars(base).values()]
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return ["__dict__", *names] if cls.__dictoffset__ else names


def set_attribute(obj: Any, name: str, value: Any) -> None:
    if is_a(obj, (nn.Module, torch.optim.Optimizer)):
        vars(obj)[name] = value
    else:
        object.__setattr__(obj, name, value)


def parts(path: str, obj: Any) -> list[Part]:
    """The entries and attributes of `obj`, and a module's layers. Numbers and text are left out."""
    if not is_a(obj, nn.Module) and storage(obj) is None:
        return []
    found = [(_path_to_entry(path, key), value) for key, value in items(obj) if type(value) not in SCALARS]
    named = [*attributes(obj).items(), *(obj.named_children() if is_a(obj, nn.Module) else ())]
    return found + [(f"{path}.{name}", value) for name, value in named if type(value) not in SCALARS]


def _path_to_entry(path: str, key: Any) -> str:
    if path.endswith(".__dict__"):
        return f"{path.removesuffix('__dict__')}{key}"
    return f"{path}[{key!r}]" if type(key) in SCALARS else f"{path}[a {type(key).__name__}]"


def walk(roots: Iterable[Part], inside: Callable[[str, Any], Iterable[Part]]) -> Iterator[Part]:
    """Each object that `inside` leads to from the roots, once, with the shortest path to it."""
    seen: dict[int, Any] = {}  # holding the objects keeps their ids from being used again
    waiting = deque(roots)
    while waiting:
        path, obj = waiting.popleft()
        if id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            waiting.extend(inside(path, obj))


def own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]
