"""Draw a model with the device of each part. What is all on one device is one line, and so is a run of like lines."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass, field

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family

_MAX_LINES = 40  # about one screen


@dataclass
class _Part:
    name: str
    type: str
    devices: set[str]
    hidden: bool = False
    parts: list[_Part] = field(default_factory=list)

    @property
    def look(self) -> object:
        return self.type, sorted(self.devices), self.hidden, [part.look for part in self.parts]


def around(value: Value, failure: Failure) -> str | None:
    """The whole model that a tensor or a module is part of, under the user's name for it."""
    whole = family.root(value)
    return draw(whole, family.dotted(whole, failure))


def draw(module: Value, name: str = "model") -> str | None:
    """None if the whole model is on one device."""
    top = _part("model" if name == module.type else name, module, set())
    if top is None or len(top.devices) < 2:
        return None
    rows = _rows(top, "", "")
    width = max(len(label) for label, _ in rows)
    lines = [f"{label:{width}}  {remark}".rstrip() for label, remark in rows]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"... and {len(lines) - _MAX_LINES} more lines"]
    return "\n".join(lines)


def _part(name: str, value: Value, seen: set[Value], hidden: bool = False) -> _Part | None:
    if value.is_tensor:
        return _Part(name, value.type, {value.device}, hidden)
    if value in seen or not (value.sort in ("module", "container") or value.users):
        return None
    seen.add(value)
    members = sorted(value.members.items(), key=lambda member: not value.registers(member[0]))
    found = (_part(key, member, seen, value.is_module and not value.registers(key)) for key, member in members)
    parts = [part for part in found if part]
    devices = set().union(*(part.devices for part in parts))
    return _Part(name, value.type, devices, hidden, parts if len(devices) > 1 else []) if parts else None


def _rows(part: _Part, first: str, rest: str) -> list[tuple[str, str]]:
    device = "" if part.parts else next(iter(part.devices))
    rows = [(f"{first}{part.name}: {part.type}", f"{device}  (not registered)".strip() if part.hidden else device)]
    runs = [list(run) for _, run in itertools.groupby(part.parts, key=lambda each: each.look)]
    for position, run in enumerate(runs, start=1):
        names = [each.name for each in run]
        label = ", ".join(names) if len(run) < 3 else f"{names[0]} to {names[-1]} ({len(run)} alike)"
        folded = dataclasses.replace(run[0], name=label)
        last = position == len(runs)
        rows += _rows(folded, rest + ("`- " if last else "|- "), rest + ("   " if last else "|  "))
    return rows
