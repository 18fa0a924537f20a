"""DataParallel joins the replicas' outputs along one dimension. They must be GPU tensors that agree in the others."""

from __future__ import annotations

import ast
import re

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, returned
from drygpu.findings import Finding, Location

_KIND = "ungatherable-output"
_NOT_SCALAR = re.compile(
    r"only for scalar outputs|cannot be converted to Scalar|only one element tensors"
    r"|more than one value is ambig|passed to Tensor.__format__"
)
# Calls whose result's shape depends on the values of a replica's own share of the batch.
_DATA_DEPENDENT = ("pad_packed_sequence", "pad_sequence", "max", "nonzero", "unique", "masked_select", "item")


def explain(failure: Failure) -> Finding | None:
    if _NOT_SCALAR.search(failure.headline):
        return _vector(failure)
    frame, wrapper = failure.library_frame("parallel/scatter_gather.py", "gather_map"), failure.instance("DataParallel")
    if frame is None:
        return _misjoined(failure)
    if wrapper is None:
        return None
    flow, parts = Flow(failure), list(frame.locals["outputs"].members.values()) if "outputs" in frame.locals else []
    returns = _returns(flow, wrapper.members["module"])
    exit_line = syntax.where(returns[0]) if returns else None
    if not parts or not all(part.is_tensor for part in parts):
        what = f"a{'n' * (parts[0].type[0] in 'aeiouAEIOU')} {parts[0].type}" if parts else "something"
        message = (
            "DataParallel can gather only tensors, in tuples, "
            f"lists and dicts of the same form, and forward returns {what}."
        )
        cause = _source_of_plain(flow, returns, parts) or exit_line
        return failure.finding(_KIND, message, cause, "Return tensors, and convert them after the call.")
    if not all(part.on_gpu for part in parts):
        message = "DataParallel can gather only GPU tensors, and forward returns one on the CPU."
        return failure.finding(
            _KIND, message, located(parts[0].origin) or exit_line, "Leave the output on the replica's GPU."
        )
    shapes = " and ".join(dict.fromkeys(str(part.shape) for part in parts))
    message = (
        f"The replicas return shapes {shapes}, which DataParallel cannot join along dimension {wrapper.scalar('dim')}."
    )
    made = failure.sources.at(parts[0].origin)
    suspects = (node for node in flow.upstream(made, *returns) if syntax.called(node) in _DATA_DEPENDENT)
    if varying := next(filter(_inside_model, suspects), None):
        fix = (
            "Pad to a length that all replicas share, "
            "such as the input's own (`total_length=` for `pad_packed_sequence`)."
        )
        return failure.finding(
            _KIND, f"{message} The shape depends on each replica's share of the data.", syntax.where(varying), fix
        )
    fix = "Return tensors that have the batch in that dimension, and the same size in every other."
    return failure.finding(_KIND, message, exit_line or located(parts[0].origin), fix)


def _inside_model(node: ast.AST) -> bool:
    return not isinstance(syntax.scope_of(node), ast.Module) and not syntax.keyword(node, "total_length")


def _returns(flow: Flow, model: Value) -> list[ast.AST]:
    return [value for forward in flow.methods(model, "forward") for value in returned(forward)]


def _source_of_plain(flow: Flow, returns: list[ast.AST], parts: list[Value]) -> Location | None:
    """The `.item()` that turned an output into a Python number."""
    if not parts or parts[0].sort != "scalar":
        return None
    nodes = (node for node in flow.upstream(*returns) if syntax.scope_of(node) is syntax.scope_of(returns[0]))
    return next((syntax.where(node) for node in nodes if syntax.called(node) in ("item", "float", "int")), None)


def _misjoined(failure: Failure) -> Finding | None:
    """A shape error about a gathered output that had no batch in the dimension along which it was joined."""
    if not re.search(r"\bsize|shape", failure.headline) or family.replica_device(failure):
        return None
    flow, numbers = Flow(failure), {int(number) for number in re.findall(r"\d+", failure.headline)}
    values = (flow.value(node) for node in (ast.walk(flow.crash) if flow.crash else ()))
    used = [tensor for value in values if value and value.sort != "object" for tensor in value.tensors(1)]
    for wrapper in failure.objects:
        if not (split := wrapper.history.split) or wrapper.scalar("dim"):
            continue
        batch, parts = next((shape[0] for shape in split.shapes.values() if shape), 0), split.parts
        for tensor in (each for each in used if located(each.origin) == located(split.site) and each.shape):
            if tensor.shape[0] == batch or tensor.shape[0] not in numbers or parts < 2:
                continue
            if tensor.shape == [parts]:
                return _vector(failure)
            if batch / parts in tensor.shape[1:] and (returns := _returns(flow, wrapper.members["module"])):
                message = (
                    "DataParallel joins outputs along dimension 0, "
                    f"which in this one is not the batch, so it comes back with shape {tensor.shape}."
                )
                fix = "Return it with the batch first, and transpose it back after the call."
                return failure.finding(
                    _KIND, message, syntax.where(returns[0]), fix, [located(split.site, "it is gathered here")]
                )
    return None


def _vector(failure: Failure) -> Finding | None:
    if family.replica_device(failure):
        return None
    splits = (value.history.split for value in failure.objects)
    calls = [(split.site, [split.parts]) for split in splits if split]
    flow = Flow(failure)
    values = [value for node in flow.upstream(flow.crash) if (value := flow.value(node))]
    values += [value for frame in failure.frames[::-1][:3] if not frame.user for value in frame.locals.values()]
    vectors = [
        tensor for value in values if value.sort != "object" for tensor in value.tensors(1) if len(tensor.shape) == 1
    ]
    for tensor in (each for each in vectors if 1 < each.shape[0] <= failure.snapshot.gpus):
        # It may be computed from the gathered vector, as `loss / steps` is.
        lines = [syntax.where(node) for node in flow.upstream(failure.sources.at(tensor.origin))]
        cause = next((located(site) for site, shape in calls if shape == tensor.shape and located(site) in lines), None)
        if cause or tensor.grad_fn == "GatherBackward":
            message = (
                f"Each replica returns a scalar, and DataParallel gathers them into a vector of {tensor.shape[0]}."
            )
            fix = "Take `.mean()` of the result before using it as a scalar."
            return failure.finding(_KIND, message, cause or located(tensor.origin), fix)
    return None
