"""What forward stores in a DataParallel replica is missing from the model afterwards, or is there on any GPU."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from drygpu.diagnose import growth
from drygpu.diagnose.errors import device_mismatch
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family, placed
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, walk
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_FIX = "Return the value from forward, or keep it in a buffer and update that in place."
_EVERYWHERE = ("device", "dtype", "shape", "size", "data", "grad", "weight", "bias")
_NOT_A_MODEL = re.compile(r"arg|cfg|conf|opt|param|out|result|batch|data|ctx|\b(torch|np|nn|F)\b")


def _describe(module: str, attribute: str) -> str:
    return f"`self.{attribute}` is set on a DataParallel replica of {module}, which is thrown away after the call."


def explain_shared(failure: Failure) -> Finding | None:
    """Replicas share the model's lists and dicts, so one that forward or a hook fills holds tensors of any GPU."""
    wrappers = [value for value in failure.objects if value.history.split]
    if not wrappers or not device_mismatch.is_mismatch(failure):
        return None
    home = family.replica_device(failure) or f"cuda:{wrappers[0].scalar('output_device')}"
    flow = Flow(failure)
    for tensor in device_mismatch.candidates_of(failure):
        made = failure.sources.at(tensor.origin)
        if not tensor.on_gpu or tensor.device == home or made is None or not placed.in_forward(flow, made):
            continue
        containers = [holder for alias in family.aliases(failure, tensor) for holder, _ in alias.holders]
        for container in (each for each in containers if each.sort == "container"):
            if store := growth.store_into(flow, container):
                message = (
                    f"All DataParallel replicas write to the one `{syntax.text(store)}`, "
                    f"so it holds a tensor on {tensor.device} where {home} is needed."
                )
                fix = "Return the value from forward, or keep one entry for each device."
                return failure.finding("replica-state-lost", message, syntax.where(store), fix)
    return None


def explain(failure: Failure) -> Finding | None:
    flow = Flow(failure)
    if failure.type not in ("AttributeError", "TypeError") or not (writes := failure.records_of(seen.ReplicaWrite)):
        return None
    read = {
        node.attr
        for node in flow.upstream(flow.crash)
        if isinstance(node, ast.Attribute) and (held := flow.value(node)) and held.is_none
    }
    for write in writes:
        missing = f"'{write.event.module}' object has no attribute '{write.event.attribute}'" in failure.headline
        if missing or ("NoneType" in failure.headline and write.event.attribute in read):
            message = _describe(write.event.module, write.event.attribute)
            return failure.finding("replica-state-lost", message, located(write.event.site), _FIX)
    return None


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for write in of(seen.ReplicaWrite, records):
        sources = Sources(write.event.sources)
        statement = sources.statement(write.event.site)
        if statement is not None and (read := _later_read(sources, statement, write)):
            message = _describe(write.event.module, write.event.attribute)
            elsewhere = syntax.statement_of(read) is not statement
            related = syntax.where(read, "the old value is read here") if elsewhere else None
            yield warning("replica-state-lost", message, located(write.event.site), _FIX, [write.rank], related)


def _later_read(sources: Sources, write: ast.AST, record: Record[seen.ReplicaWrite]) -> ast.AST | None:
    """A read that expects the write to outlive the call. A scratch value or a cache has no such read."""
    name, owner = record.event.attribute, syntax.class_of(write)
    if isinstance(write, ast.AugAssign) and not _is_set_before(write, name):
        return write
    if record.event.is_state and not _is_cache_or_move(write, name):
        return write
    in_forward = _reachable(owner, record.event.running) if owner else set()
    for read in sources.named(name):
        if not (isinstance(read, ast.Attribute) and isinstance(read.ctx, ast.Load)):
            continue
        scope = syntax.scope_of(read)
        if syntax.text(read.value) != "self":
            if syntax.function_name(read) not in record.event.running and _is_of_a_model(read):
                return read
        elif syntax.class_of(read) is owner:
            if scope not in in_forward and syntax.function_name(read) != "__init__" and _is_used(sources, scope):
                return read
            if scope is syntax.scope_of(write) and _carries_over(read, write, name):
                return read
            if scope is not syntax.scope_of(write) and scope in in_forward and _tests_a_flag(read, write, name):
                return read
    return None


def _tests_a_flag(read: ast.AST, write: ast.AST, name: str) -> bool:
    """Whether it is like `if not self.ready: self.start()`, and only `start` sets the flag after `__init__`."""
    stores = _stores(ast.walk(syntax.class_of(write) or write), name)
    later = [node for node in stores if syntax.function_name(node) != "__init__"]
    guard = syntax.statement_of(read)
    setter = syntax.function_name(write)
    calls_setter = isinstance(guard, ast.If) and any(syntax.called(node) == setter for node in ast.walk(guard))
    return calls_setter and len(later) == 1 and isinstance(syntax.literal(getattr(write, "value", None)), bool)


def _is_of_a_model(read: ast.Attribute) -> bool:
    """False for reads such as `args.scale` or `x.device`, which share the attribute's name by chance."""
    holder = syntax.text(read.value, 200)
    return "module" in holder or not (read.attr in _EVERYWHERE or _NOT_A_MODEL.search(holder))


def _is_used(sources: Sources, method: ast.AST) -> bool:
    name = getattr(method, "name", "")
    return any(getattr(node, "attr", "") == name for node in sources.nodes(name))


def _stores(nodes: Iterable[ast.AST], attribute: str) -> list[ast.AST]:
    return [node for node in nodes if getattr(node, "attr", "") == attribute and syntax.is_store(node)]


def _is_set_before(node: ast.AST, name: str) -> bool:
    statement = syntax.statement_of(node)
    stores = _stores(syntax.within(syntax.scope_of(node)), name)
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
    starts = map(methods.get, ("forward", *running))
    return set(walk(starts, lambda method: (methods.get(getattr(node, "attr", "")) for node in ast.walk(method))))
