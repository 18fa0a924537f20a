"""Why a tensor is on the device that it is on: where it was made, who holds it, and why the move missed it."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.misplaced.trace import Trace
from drygpu.diagnose.misplaced.verdict import Verdict
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, operands
from drygpu.findings import Finding

__all__ = ["Verdict", "explain", "finding", "name_of"]


def explain(failure: Failure, tensor: Value, expected: str = "") -> Verdict | None:
    """Why `tensor` is not on the `expected` device. None if nothing shows it."""
    between_gpus = tensor.on_gpu and expected.startswith("cuda") and not family.replica_device(failure)
    return Trace(Flow(failure), tensor.device, nearby=between_gpus).explain(tensor)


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
