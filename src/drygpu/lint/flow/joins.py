"""What is still known about a value where two paths through the program meet."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from drygpu.idioms import DEVICE_TYPES
from drygpu.lint.flow.definitions import External, Function, Import
from drygpu.lint.flow.placed import GUESS, Built, Device, Module, Tensor
from drygpu.lint.flow.values import UNKNOWN, Const, Mapping, Rank, Row, Sequence, Unknown, Value, is_none, unknown

EITHER = "either"  # the type of a module that stands for one of its children
MAX_ITEMS = 16  # how many items of a list are tracked one by one; more would slow each join, and rarely differ


def join(one: Any, other: Any, since: int = 0) -> Any:
    """What holds for a value that is `one` or `other`. `since` is the `clock`'s time when the paths split."""
    if one is other:
        return one
    if not (isinstance(one, Value) and isinstance(other, Value)):
        return one if one == other else UNKNOWN
    if isinstance(one, Module) and isinstance(other, Module):
        return _join_modules(one, other, since)
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return _join_tensors(one, other)
    if isinstance(one, Const) and isinstance(other, Const) and one.value == other.value:
        return one
    if isinstance(one, Row) and isinstance(other, Row):
        return _join_rows(one, other, since)
    if isinstance(one, Sequence) and isinstance(other, Sequence):
        return _join_sequences(one, other, since)
    if isinstance(one, Rank) and isinstance(other, Rank):
        return one if one.scope == other.scope else Rank(None)
    if isinstance(one, Function) and isinstance(other, Function):
        are_methods_of_one_object = one.receiver and one.receiver is other.receiver
        if one.node is other.node or are_methods_of_one_object:
            return one  # either may run, so a fault in one of them is a fault of the program
    if isinstance(one, Built) and isinstance(other, Built):
        return one
    if _is_device(one) and _is_device(other):
        return one if one == other else Device("some")
    for kept, dropped in ((one, other), (other, one)):
        if isinstance(kept, (Import, External)) and isinstance(dropped, (Import, External)):
            return kept if isinstance(kept, Import) else UNKNOWN
        # An optional layer or tensor matters only on the path that has it.
        if is_none(dropped) and not isinstance(kept, (Const, Unknown, Sequence, Mapping)):
            return kept
        if isinstance(kept, Module) and kept.inner and kept.state.born > since > 0 and _may_be_module(dropped):
            return kept
        if isinstance(kept, Rank) and isinstance(dropped, Const):
            return kept
    return unknown(one.varies and other.varies)


def join_all(values: Iterable[Value]) -> Value:
    values = list(values)
    if len(values) > 1 and all(isinstance(value, Module) for value in values):
        return _either(values)
    return functools.reduce(join, values) if values else UNKNOWN


def _may_be_module(value: Value) -> bool:
    return isinstance(value, Unknown) or (isinstance(value, Tensor) and not value.dims)


def _is_device(value: Value) -> bool:
    if isinstance(value, Const):
        return isinstance(value.value, str) and value.value.partition(":")[0] in DEVICE_TYPES
    return isinstance(value, Device)


def _join_modules(one: Module, other: Module, since: int) -> Module:
    """If one path wraps the module, the wrapper is checked from here on. If one unwraps it, the plain module is."""
    for wrapper, plain in ((one, other), (other, one)):
        if wrapper.inner is plain:
            return wrapper if wrapper.state.born > since > 0 else plain
    if one.inner and other.inner:
        one.rivals = (other, *other.rivals)
        return one
    return _either([one, other])


def _either(modules: list[Any]) -> Module:
    choice = Module(modules[0].site, type=EITHER)
    choice.state["row"] = Row(tuple(dict.fromkeys(modules)), False)
    choice.state["device"] = functools.reduce(join_places, [module.device for module in modules])
    return choice


def join_places(one: Any, other: Any) -> Any:
    """The device of something that is on `one` or on `other`: not known, unless both are GPUs."""
    if not (isinstance(one, Device) and isinstance(other, Device)) or one.is_gpu != other.is_gpu:
        return None
    return one if one == other else Device("some")


def _join_tensors(one: Tensor, other: Tensor) -> Tensor:
    return Tensor(
        device=join_places(one.device, other.device),
        dims=min(one.dims, other.dims),
        origin=one.origin or other.origin,
        dtype=one.dtype if one.dtype == other.dtype else None,
        typed_at=one.typed_at,
        graph=one.graph | other.graph,
        varies=one.varies and other.varies,
        evidence=max(one.evidence, other.evidence) if GUESS in (one.evidence, other.evidence) else one.evidence,
        site=one.site,
        role=one.role or other.role,
    )


def _join_rows(one: Row, other: Row, since: int) -> Row:
    if one.exact and other.exact and len(one.items) == len(other.items):
        return Row(tuple(join(a, b, since) for a, b in zip(one.items, other.items, strict=True)), True)
    items = tuple({id(item): item for item in one.items + other.items}.values())
    return Row(items if len(items) <= MAX_ITEMS else (join_all(items),), False)


def _join_sequences(one: Sequence, other: Sequence, since: int) -> Value:
    if any(isinstance(item, Sequence) and item in (one, other) for item in one.row.items + other.row.items):
        return UNKNOWN
    row = _join_rows(one.row, other.row, since)
    return Sequence(row.items, row.exact)
