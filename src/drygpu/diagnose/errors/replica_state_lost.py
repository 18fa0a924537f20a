"""What forward stores in a DataParallel replica is missing from the model afterwards, or is there on any GPU."""

from __future__ import annotations

import ast

from drygpu.diagnose import growth
from drygpu.diagnose.errors import device_mismatch
from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.misplaced import family, placed
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol import observations as seen

FIX = "Return the value from forward, or keep it in a buffer and update that in place."


def describe(module: str, attribute: str) -> str:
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
            return failure.finding(
                "replica-state-lost",
                describe(write.event.module, write.event.attribute),
                located(write.event.site),
                FIX,
            )
    return None
