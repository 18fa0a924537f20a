"""Who holds a tensor or a module, and what moved it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.findings import Location
from drygpu.protocol.snapshot import Move

_MAX_NESTING = 3  # containers and objects between a module and what it holds, as deep as `Value.tensors` looks


class Link(NamedTuple):
    """A module has registered something under this name."""

    module: Value
    name: str


class Moved(NamedTuple):
    module: Value
    move: Move


@dataclass(frozen=True)
class Hold:
    """A module reaches something through a plain attribute, and then through `via`, outermost first."""

    module: Value
    attribute: str
    via: tuple[Value, ...]
    path: str

    def assignment(self, failure: Failure) -> Location | None:
        return assignment(self.module, self.attribute, failure)


def aliases(failure: Failure, tensor: Value) -> list[Value]:
    others = (value for value in failure.objects if value.is_tensor and value is not tensor)
    return [tensor, *(value for value in others if value.same_memory(tensor))]


def as_weight(failure: Failure, tensor: Value | None) -> Value | None:
    """The parameter or buffer whose memory a tensor has."""
    return next(filter(registrar, aliases(failure, tensor)), None) if tensor else None


def original(module: Value, failure: Failure) -> Value:
    position = module.original
    return module if position is None else failure.objects[position]


def registrar(value: Value) -> Link | None:
    return next((Link(holder, name) for holder, name in value.holders if holder.registers(name)), None)


def lineage(value: Value) -> list[Link]:
    """The modules that `.to()` goes through to reach a value, innermost first, each with the attribute it takes."""
    found: list[Link] = []
    while (link := registrar(value)) and link not in found:
        found.append(link)
        value = link.module
    return found


def modules_above(value: Value) -> list[Value]:
    return [link.module for link in lineage(value)]


def root(value: Value) -> Value:
    return [value, *modules_above(value)][-1]


def plain_holds(value: Value, via: tuple[Value, ...] = (), path: str = "") -> Iterator[Hold]:
    for holder, name in value.holders:
        is_followed = holder.sort != "object" or holder.users or value.is_tensor
        if holder.is_module:
            if not holder.registers(name):
                yield Hold(holder, name, via, name + path)
        elif is_followed and holder not in via and len(via) < _MAX_NESTING:
            step = f".{name}" if holder.sort == "object" else "" if holder.sort == "callable" else _subscript(name)
            yield from plain_holds(holder, (holder, *via), step + path)


def _subscript(key: str) -> str:
    return f"[{key}]" if key.isdecimal() else f"[{key!r}]"


def dotted(value: Value, failure: Failure) -> str:
    """The path to a value from its outermost module, as the user would write it."""
    steps = "".join(f"[{name}]" if name.isdecimal() else f".{name}" for _, name in reversed(lineage(value)))
    top = root(value)
    spaces = [*(frame.locals for frame in failure.user_frames), *failure.globals.values()]
    names = [name for space in spaces for name, held in space.items() if held is top and name != "self"]
    owned = ((owner, name) for owner, name in top.holders if owner.sort == "object")
    names += [
        f"{label}.{name}" for owner, name in owned for space in spaces for label in space if space[label] is owner
    ]
    return (names[0] if names else top.type) + steps


def devices(module: Value) -> set[str]:
    return {tensor.device for tensor in module.weights()}


def last_move(module: Value) -> Moved | None:
    """The latest call that moved, or was meant to move, this module or one above it."""
    moves = [Moved(each, move) for each in (module, *modules_above(module)) for move in each.history.moves if move.site]
    placing = [each for each in moves if each.move.device]
    empty = [each for each in moves if each.move.verb == "to"]
    return max(placing or empty, key=lambda each: each.move.clock, default=None)


def assignment(module: Value, attribute: str, failure: Failure) -> Location | None:
    """The line that set a module's attribute. A copied module has no history, so its class's source is searched."""
    if entry := original(module, failure).history.assigned.get(attribute):
        return located(entry.site)
    own = (node for node in failure.sources.stores(attribute) if syntax.word(node.value) == "self")
    stores = [node for node in own if (definition := syntax.class_of(node)) and module.is_a(definition.name)]
    return syntax.only_line([node for node in stores if syntax.function_name(node) == "__init__"] or stores)


def construction(value: Value, failure: Failure) -> Location | None:
    """The line that built an object. If a helper builds such objects for several callers, the caller's line."""
    sites = value.history.made
    for site in sites[:-1]:
        statement = failure.sources.statement(site)
        helper = syntax.function_name(statement)
        if statement is None or not _is_returned(statement) or len(failure.sources.calls(helper)) < 2:
            return located(site)
    return located(sites[-1]) if sites else None


def _is_returned(statement: ast.AST) -> bool:
    names = {target.id for target in getattr(statement, "targets", ()) if isinstance(target, ast.Name)}
    exits = [node for node in syntax.within(syntax.scope_of(statement)) if isinstance(node, ast.Return)]
    bare = [node for node in exits if isinstance(node.value, ast.Name) and node.value.id in names]
    return isinstance(statement, ast.Return) or bool(bare)


def replica_device(failure: Failure) -> str | None:
    """The GPU of the DataParallel replica that failed."""
    worker = failure.library_frame("parallel_apply.py", "_worker")
    device = worker and worker.locals.get("device")
    return f"cuda:{device.value}" if device else None
