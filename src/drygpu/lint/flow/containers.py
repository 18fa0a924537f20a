"""Lists, tuples and dicts, and the built-in functions that work on them."""

from __future__ import annotations

import ast
import dataclasses
import re

from drygpu.lint.flow.definitions import Class, External
from drygpu.lint.flow.events import Call
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.joins import EITHER, MAX_ITEMS, join_all
from drygpu.lint.flow.objects import Checkpoint, DistributedSampler, Loader, Parameters
from drygpu.lint.flow.placed import GUESS, PLACED, SURE, Device, Module, Origin, Part, Tensor, map_tensors
from drygpu.lint.flow.values import NONE, UNKNOWN, Const, Mapping, Row, Sequence, Unknown, Value, constant, unknown
from drygpu.lint.source import last_name

ANYTHING = Row((UNKNOWN,), False)
UNEVEN = Unknown()  # an item of a range whose length differs between ranks
_LOADER_NAMES = re.compile(r"loader$|(^|_)dl$", re.IGNORECASE)
LIST_METHODS = frozenset("append add insert extend pop clear remove copy values items update".split())


def items_of(it: Interpreter, value: Value, node: ast.AST | None = None) -> Row:
    """What iterating over a value gives."""
    if isinstance(value, Sequence):
        return value.row
    if isinstance(value, Tensor):
        return Row((value.but(dims=max(value.dims - 1, 0), mark=None),), False)
    if isinstance(value, Mapping):
        return Row(tuple(UNKNOWN if key is ... else Const(key) for key in value.entries), ... not in value.entries)
    if isinstance(value, Module):
        return value.state.get("row", ANYTHING) if value.type != EITHER and "Dict" not in value.type else ANYTHING
    if isinstance(value, Parameters):
        return Sequence.of(value.module.any_weight(), keyed=value.named).row
    if isinstance(value, Loader):
        site = it.site(node) if node else value.site
        it.tell("epoch", value, site)
        origin = Origin("loader", site)
        varies = "data" if isinstance(value.attributes["sampler"], DistributedSampler) else None

        def batched(tensor: Tensor) -> Tensor:
            return tensor.but(dims=tensor.dims + 1, origin=origin, varies=varies, graph=frozenset())

        return Row((map_tensors(value.sample, batched),), False)
    if node is not None and value is UNKNOWN and _LOADER_NAMES.search(last_name(node)):
        return Row((Tensor(None, 0, Origin("loader", it.site(node)), evidence=PLACED),), False)
    return Row((unknown(value.varies),), False)


def element(row: Row) -> Value:
    return join_all(row.items)


def unpack(it: Interpreter, value: Value, count: int) -> list[Value]:
    if isinstance(value, Tensor) and value.comes_from("loader") and value.evidence < SURE:
        return [value.but(evidence=SURE if count > 1 else PLACED) for _ in range(count)]
    if isinstance(value, Tensor) and value.evidence == PLACED:  # of a module's several results, any may be a size
        return [value.but(dims=0, evidence=GUESS if number else PLACED) for number in range(count)]
    row = items_of(it, value)
    return list(row.items) if row.exact and len(row.items) == count else [element(row)] * count


def extended(row: Row, more: Row) -> Row:
    items = row.items + more.items
    return Row(items, row.exact and more.exact) if len(items) <= MAX_ITEMS else Row(items[:MAX_ITEMS], False)


def item(it: Interpreter, container: Value, key: Value, node: ast.Subscript) -> Value:
    position = constant(key)
    if isinstance(container, Mapping):
        entries = container.entries
        if isinstance(key, Const) and position in entries:
            return entries[position]
        return entries.get(..., UNKNOWN) if isinstance(key, Const) else _any_entry(it, container)
    if isinstance(container, Part):
        return container
    if isinstance(container, Module) and isinstance(position, str) and position in container.attributes:
        return container.attributes[position]
    is_choice = isinstance(container, Module) and container.type == EITHER
    if isinstance(container, (Sequence, Module)) and "row" in container.state and not is_choice:
        row = container.state["row"]
        if isinstance(node.slice, ast.Slice):
            return Sequence(row.items, exact=False) if isinstance(container, Sequence) else UNKNOWN
        if row.has_position(position):
            return row.items[position]
        picked = element(row)
        return picked.but(varies="data") if isinstance(picked, Tensor) and key.varies else picked
    if isinstance(container, Checkpoint):
        return checkpoint_part(container, key)
    return unknown(key.varies if key.varies == "rank" and isinstance(container, Sequence) else container.varies)


def _any_entry(it: Interpreter, mapping: Mapping) -> Value:
    """The entry under an unknown key. A constructor may pick any class of a registry, so the first one is checked."""
    entries = list(mapping.entries.values())
    is_registry = entries and it.is_constructing and all(isinstance(entry, (Class, External)) for entry in entries)
    return entries[0] if is_registry else join_all(entries)


def checkpoint_part(checkpoint: Checkpoint, key: Value) -> Value:
    saved = checkpoint.saved
    part = saved.entries.get(constant(key)) if isinstance(saved, Mapping) else None
    return restored(dataclasses.replace(checkpoint, saved=part))


def restored(checkpoint: Checkpoint) -> Value:
    """A loaded value as a tensor, if the program was seen to save one."""
    saved = checkpoint.saved
    if not isinstance(saved, Tensor):
        return checkpoint
    device = checkpoint.onto if checkpoint.mapped else saved.device
    device = Device("cuda") if device and device.index == "current" else device
    return Tensor(device, saved.dims, Origin("load", checkpoint.site), evidence=saved.evidence)


def set_item(it: Interpreter, container: Sequence | Mapping | Module, key: Value, value: Value) -> None:
    position = constant(key)
    if isinstance(container, Mapping):
        if not isinstance(key, Const):
            for known, old in tuple(container.entries.items()):  # any of them may have been replaced
                it.store(container.entries, known, value if isinstance(old, Tensor) else join_all((old, value)))
        it.store(container.entries, position if isinstance(key, Const) else ..., value)
        return
    row = container.state.get("row", ANYTHING)
    if row.has_position(position):
        items = list(row.items)
        items[position] = value
        it.store(container.state, "row", Row(tuple(items), True))
    else:
        kept = row.items if isinstance(container, Module) else ()
        it.store(container.state, "row", extended(Row(kept, False), Row((value,), False)))


def container_method(it: Interpreter, container: Sequence | Module, name: str, call: Call) -> Value:
    row = container.state["row"]
    if name in ("append", "add", "insert") and call.args:
        exact = name == "append" and not it.frame.loops
        it.store(container.state, "row", extended(row, Row((call.args[-1],), exact)))
    elif name in ("extend", "update") and call.args:
        source = call.args[0]
        more = Row(tuple(source.entries.values()), False) if isinstance(source, Mapping) else items_of(it, source)
        it.store(container.state, "row", extended(row, Row(more.items, more.exact and not it.frame.loops)))
    elif name in ("pop", "clear", "remove", "reverse", "sort"):
        it.store(container.state, "row", Row(row.items, False))
        return element(row)
    elif name in ("copy", "values"):
        return Sequence(row.items, row.exact)
    elif name == "items":
        return Sequence.of(element(row), keyed=True)
    else:
        return UNKNOWN
    return container if isinstance(container, Module) else NONE


def mapping_method(it: Interpreter, mapping: Mapping, name: str, call: Call) -> Value:
    entries = mapping.entries
    exact = ... not in entries
    if name == "values":
        return Sequence(tuple(entries.values()), exact)
    if name == "items":
        pairs = zip(items_of(it, mapping).items, entries.values(), strict=True)
        return Sequence(tuple(Sequence(pair) for pair in pairs), exact)
    if name == "get" and isinstance(call.get(0), Const):
        return entries.get(constant(call.get(0)), UNKNOWN)
    if name == "get" and len(call.args) == 1 and it.is_constructing:
        return _any_entry(it, mapping)
    if name == "copy":
        return Mapping(entries)
    if name in ("update", "pop", "setdefault", "clear", "popitem"):
        for key in (*entries, ...):
            it.store(entries, key, UNKNOWN)
    return UNKNOWN


def builtin(it: Interpreter, name: str, call: Call) -> Value | None:
    """A built-in function on containers, or None if `name` is not one."""
    rows = (items_of(it, value, call.node_of(number)) for number, value in enumerate(call.args))
    if name in ("list", "tuple", "set", "iter", "sorted", "reversed", "tqdm", "cycle", "islice", "track"):
        first = call.args[0] if call.args else None
        is_unknown = first is UNKNOWN and call.args[-1] is UNKNOWN
        if isinstance(first, Parameters) or (isinstance(first, Loader) if name == "tqdm" else is_unknown):
            return first
        row = next(rows, Row((), name != "tqdm"))
        return Sequence(row.items, row.exact and name in ("list", "tuple", "tqdm"))
    if name == "enumerate" and call.args:
        row = next(rows)
        start = constant(call.get(1, "start") or Const(0))
        exact = row.exact and type(start) is int
        pairs = ((Const(start + number) if exact else UNKNOWN, value) for number, value in enumerate(row.items))
        return Sequence(tuple(map(Sequence, pairs)), exact)
    if name == "zip" and call.args and not call.open:
        columns = list(rows)
        if all(column.exact for column in columns):
            return Sequence(tuple(map(Sequence, zip(*(column.items for column in columns), strict=False))))
        return Sequence.of(Sequence(tuple(map(element, columns))))
    if name == "next" and call.args:
        row = next(rows)
        return row.items[0] if row.exact and row.items else element(row)
    if name == "sum" and call.args:
        total = element(next(rows))
        return total.but() if isinstance(total, Tensor) else unknown(total.varies)
    if name in ("dict", "OrderedDict"):
        return _dict(it, call)
    return None


def _dict(it: Interpreter, call: Call) -> Value:
    entries: dict[object, Value] = {...: UNKNOWN} if call.open else {}
    if call.args and isinstance(call.args[0], Mapping):
        entries |= call.args[0].entries
    elif call.args:
        for pair in items_of(it, call.args[0]).items:
            key, value = unpack(it, pair, 2)
            entries[key.value if isinstance(key, Const) else ...] = value
    return Mapping(entries | call.kwargs)
