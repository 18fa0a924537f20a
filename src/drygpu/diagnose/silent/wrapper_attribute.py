"""An attribute that was meant for the model and landed on its wrapper."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from drygpu.diagnose.silent.warning import each, warning
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol.records import Record


def check(records: Sequence[Record]) -> Iterator[Finding]:
    for record in each(records, "wrapper-write"):
        name = record["attribute"]
        if any(map(_is_set_inside, Sources(record["sources"]).named(name))):
            continue  # the program keeps both in step
        message = (
            f"`{name}` is set on the {record['wrapper']} wrapper. The {record['module']} inside keeps using its own."
        )
        yield warning(record, "wrapper-attribute", message, record["site"], f"Set `model.module.{name}` instead.")


def _is_set_inside(node: ast.AST) -> bool:
    stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return stored and getattr(getattr(node, "value", None), "attr", "") == "module"
