"""The objects that a failure's frames can reach, as plain data. No code of the program's runs to describe them."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from drygpu.machine.observe import data_parallel, history, tensors
from drygpu.protocol import records
from drygpu.protocol.snapshot import Thing
from drygpu.usercode import is_user_file

# These limits keep a snapshot to about a second and a few megabytes, whatever the program holds.
_MAX_OBJECTS = 30_000
_MAX_COUNTED = 100_000
_MAX_WEIGHED = 2000
_FEW = 8  # a batch or a model's output has no more parts than this
_MAX_ITEMS = 48
_MAX_ATTRIBUTES = 400
_MAX_GRAPHS = 200
_MAX_GRAPH_NODES = 5000
_DEPTH = 6
_LIBRARY_COST = 2  # a library's object uses up the depth faster than the user's
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_SCALARS = (type(None), bool, int, float, str)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {"_former_parameters", "_flat_weights"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")

Members = Iterable[tuple[str, Any]]


class Heap:
    """`add` the roots, the most important first, then `finish`. Breadth first, so a limit cuts off what is far."""

    def __init__(self) -> None:
        self.objects: list[Thing] = []
        self._positions: dict[int, int] = {}
        self._kept: list[Any] = []  # so that no id is reused before we are done
        self._pending: collections.deque[tuple[Any, Thing, int]] = collections.deque()

    def add_facts(self, facts: Thing) -> int:
        self.objects.append(facts)
        return len(self.objects) - 1

    def add(self, thing: Any, depth: int = _DEPTH) -> int:
        if id(thing) not in self._positions:
            facts = _describe(thing)
            self._positions[id(thing)] = self.add_facts(facts)
            self._kept.append(thing)
            if facts.sort == "module" or (depth > 0 and facts.sort not in ("tensor", "scalar")):
                self._pending.append((thing, facts, depth))
        return self._positions[id(thing)]

    def add_names(self, names: Members, depth: int = _DEPTH) -> dict[str, int]:
        return {name: self.add(thing, depth) for name, thing in names if not _is_noise(name, thing)}

    def finish(self) -> None:
        while self._pending and len(self.objects) < _MAX_OBJECTS:
            thing, facts, depth = self._pending.popleft()
            with records.guard("describing the objects around an error"):
                if facts.sort == "module":
                    self._expand_module(thing, facts)
                else:
                    cost = _LIBRARY_COST if facts.sort == "object" and not _is_users(type(thing)) else 1
                    facts.links = self.add_names(_members(thing), depth - cost)

    def weigh_graphs(self) -> None:
        """Add the size of its autograd graph to each tensor that is not just one item of many."""
        in_bulk = {item for facts in self.objects if facts.length > _FEW for item in facts.links.values()}
        graphs = [thing for thing in self._kept if self.objects[self._positions[id(thing)]].grad_fn]
        for tensor in [each for each in graphs if self._positions[id(each)] not in in_bulk][:_MAX_GRAPHS]:
            self.objects[self._positions[id(tensor)]].graph_nodes = tensors.graph_nodes(tensor, _MAX_GRAPH_NODES)

    def _expand_module(self, module: nn.Module, facts: Thing) -> None:
        own = _attributes(module)
        tables = [own.get(name) for name in ("_parameters", "_former_parameters", "_buffers", "_modules")]
        registered = {name: member for table in tables if table for name, member in _items(table) if member is not None}
        plain = [(name, member) for name, member in own.items() if name not in _MODULE_INTERNALS]
        plain += [(name, own[name]) for name in _HOOKS if own.get(name)]
        facts.links = self.add_names([*plain, *registered.items()])
        facts.registered = [name for name in registered if type(name) is str]
        if len(list(_items(own.get("_modules")))) == 1:  # it may be a wrapper
            for child in registered.values():
                self._note_class(child)
        if own.get("_is_replica"):
            original = data_parallel.original(module)
            facts.replica = True
            facts.original = None if original is None else self.add(original)

    def _note_class(self, module: Any) -> None:
        if issubclass(type(module), nn.Module):
            offered = {name for base in type(module).__mro__ for name in vars(base)} - vars(nn.Module).keys()
            self.objects[self.add(module)].offers = sorted(offered)


def _describe(thing: Any) -> Thing:
    kind = type(thing)
    if issubclass(kind, torch.Tensor):
        return tensors.describe(thing)
    if kind in _SCALARS or kind in (torch.device, torch.dtype):
        value = thing if kind in _SCALARS else str(thing)
        too_big = kind is int and abs(thing) > 1 << 64
        return Thing("scalar", kind.__name__, value=value[:200] if kind is str else 1 << 64 if too_big else value)
    if issubclass(kind, (*_SEQUENCES, dict)):
        return _container(thing)
    if issubclass(kind, types.FunctionType | types.MethodType | functools.partial):
        return Thing("callable", type(thing).__name__)
    facts = Thing("module" if issubclass(kind, nn.Module) else "object", kind.__name__, users=_is_users(kind))
    facts.bases = [base.__name__ for base in kind.__mro__[:-1]]
    if kind is torch.Generator:
        facts.device = str(thing.device)
    if known := history.find(thing):  # a copy, since the program may go on and change it
        facts.history = copy.copy(known)
        facts.history.assigned = {name: each for name, each in list(known.assigned.items()) if type(name) is str}
    return facts


def _container(container: Any) -> Thing:
    """With what it weighs on the GPU: its tensors, and those of the tuples and dicts in it."""
    items = [item for _, item in itertools.islice(_items(container), _MAX_COUNTED)]
    facts = Thing("container", type(container).__name__, length=len(items))
    if not items or (type(items[0]) in _SCALARS and type(items[-1]) in _SCALARS):
        return facts
    for item in (sample := items[:_MAX_WEIGHED]):
        nested = issubclass(type(item), tuple | list | dict)
        parts = [part for _, part in itertools.islice(_items(item), _FEW)] if nested else [item]
        held = [part for part in parts if issubclass(type(part), torch.Tensor) and type(part) is not nn.Parameter]
        facts.graphs += any(map(tensors.holds_graph, held))
        facts.gpu_bytes += sum(map(tensors.gpu_bytes, held))
    facts.gpu_bytes = facts.gpu_bytes * len(items) // len(sample)
    return facts


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(container), dict):
        return list(itertools.islice(dict.items(container), _MAX_COUNTED))
    base = next((base for base in _SEQUENCES if issubclass(type(container), base)), None)
    return enumerate(base.__iter__(container)) if base else ()  # type: ignore[attr-defined]


def _members(thing: Any) -> Members:
    kind = type(thing)
    if issubclass(kind, (*_SEQUENCES, dict)):
        items = list(itertools.islice(_items(thing), _MAX_ITEMS))
        fields = getattr(kind, "_fields", ())
        keyed = [(str(key) if type(key) in _SCALARS else f"#{place}", item) for place, (key, item) in enumerate(items)]
        return [*zip(fields, (item for _, item in items), strict=False), *keyed]
    if kind is types.MethodType:
        return [("__self__", thing.__self__)]
    if issubclass(kind, functools.partial):
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    if kind is types.FunctionType:
        return _closure(thing)
    return itertools.islice(_attributes(thing).items(), _MAX_ATTRIBUTES)


def _closure(function: types.FunctionType) -> Members:
    members = [("__defaults__", function.__defaults__)] if function.__defaults__ else []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            members.append((name, cell.cell_contents))
    return members


def _attributes(thing: Any) -> dict[str, object]:
    """An object's own attributes, after the plain ones that the user's classes give it."""
    found = {}
    for base in reversed(thing.__mro__ if issubclass(type(thing), type) else type(thing).__mro__):
        if _is_users(base):
            for name, member in vars(base).items():
                with contextlib.suppress(AttributeError, TypeError):
                    if type(member) is types.MemberDescriptorType:
                        found[name] = member.__get__(thing)
                    elif not hasattr(type(member), "__get__"):
                        found[name] = member
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(thing, "__dict__") if not issubclass(type(thing), type) else {})
    return found


@functools.lru_cache(maxsize=1024)
def _is_users_module(name: str) -> bool:
    file = _attributes_of_module(sys.modules.get(name)).get("__file__")
    return is_user_file(file) if isinstance(file, str) else name == "__main__"


def _attributes_of_module(module: Any) -> dict[str, object]:
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def _is_users(kind: type) -> bool:
    return _is_users_module(str(vars(kind).get("__module__")))


def _is_noise(name: Any, thing: Any) -> bool:
    """Libraries' Python modules and classes lead to everything, and explain nothing."""
    if type(name) is not str or (
        name.startswith("__") and name.endswith("__") and name not in ("__self__", "__defaults__")
    ):
        return True
    if issubclass(type(thing), types.ModuleType):
        return not _is_users_module(str(_attributes_of_module(thing).get("__name__")))
    return issubclass(type(thing), type) and not _is_users(thing)
