"""A moved copy of a parameter is a plain tensor: no optimizer takes it, and no checkpoint has it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors.wrapper_prefix import keys
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import spellings
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_KIND = "parameter-lost"
_MOVE_FIRST = "Move it first, then call `.requires_grad_()`."
_FIX = "Make the tensor on its device and wrap it last, `nn.Parameter(tensor.to(device))`, or just move the module."


def explain(failure: Failure) -> Finding | None:
    headline, flow = failure.headline, Flow(failure)
    if "can't optimize a non-leaf Tensor" in headline:
        frame = failure.library_frame("optim/optimizer.py", "add_param_group")
        tensor = frame and frame.locals.get("param")
        if tensor and "Copy" in tensor.grad_fn:
            message = (
                "The optimizer is given a moved copy of a tensor that requires gradients. Gradients go to the original."
            )
            return failure.finding(_KIND, message, located(tensor.origin), _MOVE_FIRST)
    if headline.startswith("cannot assign 'torch.cuda.") and "as parameter" in headline:
        message = "A tensor that was moved or computed is assigned to a parameter's name, and it is no nn.Parameter."
        return failure.finding(_KIND, message, failure.crash, _FIX)
    if "NoneType" in headline and flow.crash is not None:
        for node in flow.upstream(flow.crash):
            tensor = flow.value(getattr(node, "value", None)) if getattr(node, "attr", "") == "grad" else None
            made = failure.sources.at(tensor.origin) if tensor and "Copy" in tensor.grad_fn else None
            if made is not None and spellings.is_move(made, flow):
                message = (
                    f"`{syntax.text(node)}` is None: the tensor is a moved copy, and gradients go to the original."
                )
                return failure.finding(_KIND, message, syntax.where(made), _MOVE_FIRST)
    unexpected = {key.rpartition(".")[2] for key in keys(failure.message, "Unexpected")}
    for lost in failure.records_of(seen.ParameterLost):
        if lost.event.attribute in unexpected or "empty parameter list" in headline:
            return failure.finding(
                _KIND, _describe(lost.event.module, lost.event.attribute), located(lost.event.site), _FIX
            )
    return None


def _describe(module: str, attribute: str) -> str:
    return (
        f"`self.{attribute}` of {module} is a moved copy of an nn.Parameter, "
        "not a parameter, so it is neither trained nor saved."
    )


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.ParameterLost, records):
        message = _describe(record.event.module, record.event.attribute)
        yield warning(_KIND, message, located(record.event.site), _FIX, [record.rank])
