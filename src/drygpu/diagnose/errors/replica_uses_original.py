"""A hook that is a method stays bound to the original module, so a DataParallel replica never sees what it stores."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    if failure.type not in ("AssertionError", "AttributeError", "TypeError") or not family.replica_device(failure):
        return None
    flow, hooks = Flow(failure), _hooks(failure)
    for read in (node for node in flow.upstream(flow.crash) if isinstance(node, ast.Attribute)):
        replica = flow.value(read.value)
        if replica is None or not replica.replica or ((held := flow.value(read)) and held.is_tensor):
            continue
        stored = family.original(replica, failure).members.get(read.attr)
        for store in flow.stores(read) if stored and stored.is_tensor else ():
            if hook := hooks.get(syntax.function_name(store.target)):
                message = (
                    f"The hook `{syntax.text(hook)}` is bound to the original {replica.type}, "
                    f"so the DataParallel replica never gets `{syntax.text(read)}`."
                )
                fix = "Store the values in a dict that is made in `__init__`, with one entry for each device."
                related = [syntax.where(hook, "the hook is registered here")]
                return failure.finding("replica-uses-original", message, syntax.where(store.target), fix, related)
    return None


def _hooks(failure: Failure) -> dict[str, ast.Attribute]:
    """The methods on the lines that were seen to register a hook, by name."""
    entries = (item for value in failure.objects for item in value.history.assigned.items())
    lines = {entry.site for name, entry in entries if name.endswith("_hooks")}
    nodes = (node for line in lines for node in failure.sources.on_line(line))
    return {node.attr: node for node in nodes if isinstance(node, ast.Attribute)}
