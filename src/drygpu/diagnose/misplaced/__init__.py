"""Why a tensor is on the device that it is on: where it was made, who holds it, and why the move missed it."""

from __future__ import annotations

import ast
import dataclasses

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import advice, family
from drygpu.diagnose.misplaced.trace import Trace
from drygpu.diagnose.misplaced.verdict import Verdict
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding


def explain(failure: Failure, tensor: Value | None, expected: str, device: str = "cpu") -> Verdict | None:
    """Why `tensor` is not on the `expected` device. None if nothing shows it.

    Without a tensor, the question is about an operand on `device` that the snapshot does not have.
    """
    if tensor:
        between_gpus = tensor.on_gpu and expected.startswith("cuda") and not family.replica_device(failure)
        verdict = Trace(Flow(failure), tensor.device, nearby=between_gpus).explain(tensor)
    else:
        verdict = Trace(Flow(failure), device).unseen()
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
    for node in (node for operand in flow.crash_operands for node in ast.walk(operand)):
        if flow.holds(node, tensor):
            return syntax.text(node)
    if weight := family.as_weight(failure, tensor):
        return family.dotted(weight, failure)
    made = failure.sources.at(tensor.origin)
    return syntax.text(made, 40) if isinstance(made, ast.expr) and made not in flow.running_nodes else None
