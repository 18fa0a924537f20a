"""An attribute that was meant for the model and landed on its wrapper."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.silent.warning import warning
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.WrapperWrite, records):
        name, wrapper, module = record.event.attribute, record.event.wrapper, record.event.module
        if any(map(_is_set_inside, Sources(record.event.sources).named(name))):
            continue  # the program keeps both in step
        message = f"`{name}` is set on the {wrapper} wrapper. The {module} inside keeps using its own."
        yield warning(record, "wrapper-attribute", message, record.event.site, f"Set `model.module.{name}` instead.")


def _is_set_inside(node: ast.AST) -> bool:
    stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return stored and getattr(getattr(node, "value", None), "attr", "") == "module"
