"""An attribute that forward set on a DataParallel replica is missing from the model afterwards."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.flow import Flow
from drygpu.findings import Finding

FIX = "Return the value from forward, or keep it in a buffer and update that in place."


def describe(module: str, attribute: str) -> str:
    return f"`self.{attribute}` is set on a DataParallel replica of {module}, which is thrown away after the call."


def explain(failure: Failure) -> Finding | None:
    flow = Flow(failure)
    if failure.type not in ("AttributeError", "TypeError") or not (writes := failure.records_of("replica-write")):
        return None
    read = {
        node.attr
        for node in flow.upstream(flow.crash)
        if isinstance(node, ast.Attribute) and (held := flow.value(node)) and held.is_none
    }
    for write in writes:
        missing = f"'{write['module']}' object has no attribute '{write['attribute']}'" in failure.headline
        if missing or ("NoneType" in failure.headline and write["attribute"] in read):
            return failure.finding(
                "replica-state-lost", describe(write["module"], write["attribute"]), located(write["site"]), FIX
            )
    return None
