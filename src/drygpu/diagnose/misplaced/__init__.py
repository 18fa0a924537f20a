"""Why a tensor is on the device that it is on: where it was made, who holds it, and why the move missed it."""

from __future__ import annotations

import ast
import dataclasses

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import advice, family
from drygpu.diagnose.misplaced.trace import Trace
from drygpu.diagnose.misplaced.verdict import Verdict
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, operands
from drygpu.findings import Finding

__all__ = ["Verdict", "explain", "explain_unseen", "finding", "name_of"]


def explain(failure: Failure, tensor: Value, expected: str = "") -> Verdict | None:
    """Why `tensor` is not on the `expected` device. None if nothing shows it."""
    between_gpus = tensor.on_gpu and expected.startswith("cuda") and not family.replica_device(failure)
    return _completed(failure, Trace(Flow(failure), tensor.device, nearby=between_gpus).explain(tensor), expected)


def explain_unseen(failure: Failure, device: str, expected: str) -> Verdict | None:
    """The same for an operand on `device` that the snapshot does not have."""
    return _completed(failure, Trace(Flow(failure), device).unseen(), expected)


def _completed(failure: Failure, verdict: Verdict | None, expected: str) -> Verdict | None:
    if verdict is None:
        return None
    node = failure.sources.statement(verdict.cause)
    return dataclasses.replace(verdict, fix=advice.with_device(Flow(failure), verdict.fix, node, expected))


def finding(failure: Failure, verdict: Verdict, situation: str) -> Finding:
    """`situation` says what is where; the verdict adds why."""
    message = f"{situation} {verdict.why}"
    return failure.finding(verdict.kind, message, verdict.cause, verdict.fix, verdict.related, verdict.detail)


def name_of(failure: Failure, tensor: Value) -> str | None:
    """What the user calls a tensor: by the failing line if it is there, else by its module or the line that made it."""
    flow = Flow(failure)
    for operand in operands(flow.crash) if flow.crash else ():
        for node in ast.walk(operand):
            value = flow.value(node)
            if value and value.is_tensor and value.same_memory(tensor):
                return syntax.text(node)
    for alias in family.aliases(failure, tensor):
        if family.registrar(alias):
            return family.dotted(alias, failure)
    made = failure.sources.at(tensor.origin)
    return (
        syntax.text(made, 40) if isinstance(made, ast.expr) and all(made is not now for _, now in flow.stack) else None
    )
