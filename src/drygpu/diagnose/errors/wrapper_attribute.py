"""A wrapper such as DataParallel passes on calls, and nothing else. The model's own attributes are one level down."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors import incomplete_unwrap
from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_MISSING = re.compile(r"'(\w+)' object has no attribute '(\w+)'")
_PROTOCOL = re.compile(
    r"'(\w*DataParallel)' (?:object is not (?:subscriptable|iterable)|object does not support item|has no len)"
)
_WRAPPERS = re.compile(r"Parallel|DDP|FSDP|\bDP\b|OptimizedModule")


def explain(failure: Failure) -> Finding | None:
    flow = Flow(failure)
    if protocol := _PROTOCOL.search(failure.headline):
        message = f"{protocol[1]} passes calls on to the model inside it, but not indexing, iteration or `len`."
        return failure.finding("wrapper-attribute", message, failure.crash, "Use `model.module` here.")
    match, frame = _MISSING.search(failure.headline), failure.library_frame("nn/modules/module.py", "__getattr__")
    if failure.type != "AttributeError" or not match or not frame:
        return None
    holder, name = frame.locals["self"], match[2]
    if name == "module":
        return _not_wrapped(failure, holder)
    inner = _inner(holder)
    if inner is None or not (name in inner.members or name in inner.offers):
        return None  # a misspelt name is an ordinary bug
    situation = (
        f"`{name}` belongs to the {inner.type} inside {holder.type}, and the wrapper does not pass attributes on."
    )
    start = flow.crash.value if isinstance(flow.crash, ast.Attribute) else flow.crash
    if start and (finding := incomplete_unwrap.explain(flow, start, holder.type, situation)):
        return finding
    fix = f"Ask the model inside: `drygpu.unwrap(model).{name}`, or `model.module.{name}` if it is always wrapped."
    return failure.finding(
        "wrapper-attribute", situation, failure.crash, fix, [located(holder.made, "the model is wrapped here")]
    )


def _inner(wrapper: Value) -> Value | None:
    """The model at the bottom of one or more wrappers."""
    names = wrapper.registered
    known = [name for name in names if name in incomplete_unwrap.INNER] or (
        names if len(names) == 1 and _WRAPPERS.search(wrapper.type) else []
    )
    child = wrapper.members.get(known[0]) if known else None
    return (_inner(child) or child) if child and child.is_module else None


def _not_wrapped(failure: Failure, model: Value) -> Finding | None:
    wraps = [call for call in failure.sources.nodes() if _WRAPPERS.search(syntax.called(call))]
    if not wraps:
        return None
    message = f"`.module` exists only on a wrapper, and in this run `{family.dotted(model, failure)}` is not one."
    fix = "Use `drygpu.unwrap(model)`, which works whether or not the model is wrapped."
    related = [syntax.where(wraps[0], "the model is wrapped here, in some runs")]
    return failure.finding("wrapper-attribute", message, failure.crash, fix, related)


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.WrapperWrite, records):
        name, wrapper, module = record.event.attribute, record.event.wrapper, record.event.module
        if any(getattr(store.value, "attr", "") == "module" for store in Sources(record.event.sources).stores(name)):
            continue  # the program keeps both in step
        message = f"`{name}` is set on the {wrapper} wrapper. The {module} inside keeps using its own."
        yield warning(
            "wrapper-attribute",
            message,
            located(record.event.site),
            f"Set `model.module.{name}` instead.",
            [record.rank],
        )
