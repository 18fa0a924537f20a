"""Code that treats a DataParallel replica as the model: it lists its parameters, or keeps state in it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors import replica_parameters, replica_state_lost, wrong_split
from drygpu.diagnose.silent.warning import warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_EVERYWHERE = ("device", "dtype", "shape", "size", "data", "grad", "weight", "bias")
_NOT_A_MODEL = re.compile(r"arg|cfg|conf|opt|param|out|result|batch|data|ctx|\b(torch|np|nn|F)\b")


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.ReplicaListing, records):
        statement = Sources(record.event.sources).statement(record.event.site)
        if statement is not None and not _expects_nothing(statement):
            fix = "Name the weights directly, as in `self.linear.weight`, or compute this outside forward."
            yield warning(record, "replica-parameters", replica_parameters.WHY, record.event.site, fix)
    for split in of(seen.SequenceSplit, records):
        message = wrong_split.along_time(list(split.event.shape))
        yield warning(split, "wrong-split", message, split.event.site, wrong_split.ALONG_TIME_FIX)
    for write in of(seen.ReplicaWrite, records):
        sources = Sources(write.event.sources)
        statement = sources.statement(write.event.site)
        if statement is not None and (read := _later_read(sources, statement, write)):
            message = replica_state_lost.describe(write.event.module, write.event.attribute)
            elsewhere = syntax.statement_of(read) is not statement
            related = syntax.where(read, "the old value is read here") if elsewhere else None
            yield warning(write, "replica-state-lost", message, write.event.site, replica_state_lost.FIX, related)


def _expects_nothing(statement: ast.AST) -> bool:
    """Whether the code has a way out for an empty list, or only takes a first item and so fails loudly."""
    guarded = any(isinstance(above, ast.Try) for above in syntax.ancestors(statement))
    leaves = isinstance(statement, ast.For) and isinstance(statement.body[-1], ast.Return | ast.Break)
    return guarded or leaves or any(syntax.called(node) in ("next", "chain") for node in ast.walk(statement))


def _later_read(sources: Sources, write: ast.AST, record: Record[seen.ReplicaWrite]) -> ast.AST | None:
    """A read that expects the write to outlive the call. Scratch values and caches have none, and lose nothing."""
    name, owner = record.event.attribute, syntax.class_of(write)
    if isinstance(write, ast.AugAssign) and not _is_set_before(write, name):
        return write
    if record.event.is_state and not _is_cache_or_move(write, name):
        return write
    in_forward = _reachable(owner, record.event.running) if owner else set()
    for read in sources.nodes(name):
        if not (isinstance(read, ast.Attribute) and read.attr == name and isinstance(read.ctx, ast.Load)):
            continue
        scope = syntax.scope_of(read)
        if syntax.text(read.value) != "self":
            if getattr(scope, "name", "") not in record.event.running and _is_of_a_model(read):
                return read
        elif syntax.class_of(read) is owner:
            if scope not in in_forward and getattr(scope, "name", "") != "__init__" and _is_used(sources, scope):
                return read
            if scope is syntax.scope_of(write) and _carries_over(read, write, name):
                return read
            if scope is not syntax.scope_of(write) and scope in in_forward and _tests_a_flag(read, write, name):
                return read
    return None


def _tests_a_flag(read: ast.AST, write: ast.AST, name: str) -> bool:
    """`if not self.ready: self.start()`, where `start` is the only method that sets the flag after `__init__`."""
    stores = [
        node
        for node in ast.walk(syntax.class_of(write) or write)
        if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store)
    ]
    later = [node for node in stores if getattr(syntax.scope_of(node), "name", "") != "__init__"]
    guard = syntax.statement_of(read)
    setter = getattr(syntax.scope_of(write), "name", "")
    calls_setter = isinstance(guard, ast.If) and any(syntax.called(node) == setter for node in ast.walk(guard))
    return calls_setter and len(later) == 1 and isinstance(syntax.literal(getattr(write, "value", None)), bool)


def _is_of_a_model(read: ast.Attribute) -> bool:
    """`args.scale`, `output.loss` and `x.device` share a name with the attribute by chance."""
    holder = syntax.text(read.value, 200)
    return "module" in holder or not (read.attr in _EVERYWHERE or _NOT_A_MODEL.search(holder))


def _is_used(sources: Sources, method: ast.AST) -> bool:
    name = getattr(method, "name", "")
    return any(getattr(node, "attr", "") == name for node in sources.nodes(name))


def _is_set_before(node: ast.AST, name: str) -> bool:
    statement = syntax.statement_of(node)
    stores = (
        each
        for each in syntax.within(syntax.scope_of(node))
        if isinstance(each, ast.Attribute) and each.attr == name and isinstance(each.ctx, ast.Store)
    )
    return any(syntax.start(syntax.statement_of(each)) < syntax.start(statement) for each in stores)


def _carries_over(read: ast.AST, write: ast.AST, name: str) -> bool:
    """Whether a read, in the function of the write, gets the previous call's value and does more than test a cache."""
    if syntax.start(syntax.statement_of(read)) > syntax.start(write) or _is_set_before(read, name):
        return False
    guards = [above for above in syntax.ancestors(write) if isinstance(above, ast.If)]
    if any(read in ast.walk(guard.test) for guard in guards):
        return isinstance(syntax.literal(getattr(write, "value", None)), bool)  # a done-once flag, and not a cache
    return not _is_cache_or_move(write, name)


def _is_cache_or_move(write: ast.AST, name: str) -> bool:
    """Whether the next call would simply make the same value again."""
    value = getattr(write, "value", write)
    converted = syntax.called(value) in ("to", "cuda", "type_as", "float", "half", "type")
    tests = [ast.unparse(above.test) for above in syntax.ancestors(write) if isinstance(above, ast.If)]
    cached = any(name in test or "cache" in test for test in tests)
    return cached or (converted and getattr(syntax.receiver(value), "attr", "") == name)


def _reachable(owner: ast.ClassDef, running: list[str]) -> set[ast.AST]:
    """The methods that run as part of forward."""
    methods = {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
    pending, found = [name for name in ("forward", *running) if name in methods], set()
    while pending:
        if (method := methods[pending.pop()]) not in found:
            found.add(method)
            pending += [
                node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute) and node.attr in methods
            ]
    return {*found}
