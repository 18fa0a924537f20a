"""A kernel met a value that is out of range. A GPU says only that; this names the call, value and source."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from drygpu.diagnose.failure import Failure, Operator, Value
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, operands
from drygpu.findings import Finding, Location

_KIND = "device-assert"
_NEARBY = 12  # expressions, or about three statements: arithmetic further back is on other values


@dataclass
class _Overrun:
    indices: Value
    table: Value | None
    value: int
    size: int | None
    lowest: int


def explain(failure: Failure) -> Finding | None:
    if failure.rule != "device-assert" and "device-side assert" not in failure.headline:  # it may come as text
        return None
    operator = failure.operator
    if operator is None:
        return failure.finding(
            _KIND, "A kernel met a value that is out of range.", None, "Check indices, class labels and probabilities."
        )
    call = located(operator.site, "the kernel that asserts is called here")
    if overrun := _overrun(operator):
        return _out_of_range(failure, operator, overrun, call)
    given = [tensor for tensor in failure.operands if tensor.extremes]
    odd = next((each for each in given if not all(0 <= bound <= 1 for bound in each.extremes or ())), None)
    message = f"A kernel asserts in `{operator.name}`: {operator.message.strip().partition(chr(10))[0].rstrip('.')}."
    if odd and odd.extremes:
        message += " One operand ranges from {:.4g} to {:.4g}.".format(*odd.extremes)
    fix = "Bring the values into range before this call."
    if "binary_cross_entropy" in operator.name:
        fix = "Give it probabilities and targets in [0, 1], or use `BCEWithLogitsLoss` on raw scores."
        loss = failure.instance("BCELoss")
        if odd is given[0] and loss and loss.made:
            return failure.finding(
                _KIND, message, located(loss.made), fix, [located(odd.origin, "the scores are made here")]
            )
    return failure.finding(_KIND, message, (odd and located(odd.origin)) or located(operator.site), fix, [call])


def _overrun(operator: Operator) -> _Overrun | None:
    integers = [
        tensor for _, tensor in operator.operands if tensor.dtype.startswith(("int", "uint")) and tensor.extremes
    ]
    named = [tensor for name, tensor in operator.operands if tensor in integers and re.match("ind|target", name)]
    if not (candidates := named or integers):
        return None
    table = next((tensor for _, tensor in operator.operands if tensor not in candidates), None)
    size = int(stated[1]) if (stated := re.search(r"size (\d+)", operator.message)) else None
    if size is None and table and table.shape:
        size = table.shape[min(1, len(table.shape) - 1) if "loss" in operator.name else 0]
    wraps = re.search(r"^aten::(index|index_put_|_index_put_impl_)$|index\.Tensor", operator.name)  # -1 is the last
    for indices in candidates:
        low, high = map(int, indices.extremes or ())
        if low < (-(size or 0) if wraps else 0):
            return _Overrun(indices, table, low, size, low)
        if size is None or high >= size:
            return _Overrun(indices, table, high, size, low)
    return None


def _out_of_range(failure: Failure, operator: Operator, overrun: _Overrun, call: Location | None) -> Finding:
    flow, value, size = Flow(failure), overrun.value, overrun.size
    loss = "loss" in operator.name
    what, room = ("label", "classes") if loss else ("index", "entries")
    message = f"The {what} {value} reaches `{operator.name}`" + (
        f", which has {size} {room} (0 to {size - 1})." if size else "."
    )
    nodes = _history_of(flow, overrun.indices)
    sized = _sizing(failure, overrun.table)
    related = [call, sized and Location(sized.file, sized.line, f"the {size} {room} are set here")]
    if value == size and (shift := next(filter(_counts_from_one, nodes), None)) and overrun.lowest >= 1:
        return failure.finding(
            _KIND, f"{message} The values count from 1.", syntax.where(shift), "Number them from 0.", related
        )
    marker = next((node for node in nodes if syntax.literal(node) == value and _is_stored_number(node)), None)
    if marker is not None and (value < 0 or value != size or loss):
        fix = "Replace or mask this marker before the lookup."
        if loss:
            fix = f"Pass `ignore_index={value}` to the loss, or mark with -100."
        used = _first_use(flow, marker, nodes)
        return failure.finding(_KIND, f"{message} It is written into the data here.", syntax.where(used), fix, related)
    made = located(overrun.indices.origin, f"the {what} tensor is made here")
    if value < 0 or sized is None:
        # The nearest line that computes the values, as opposed to passing, reshaping or moving them.
        arithmetic = next((syntax.where(node) for node in nodes[:_NEARBY] if isinstance(node, ast.BinOp)), None)
        cause = arithmetic or located(overrun.indices.origin) or failure.crash
        return failure.finding(_KIND, message, cause, "Keep the values in range.", related)
    fix = f"Give the layer at least {value + 1} {room}, or keep the values below {size}."
    return failure.finding(_KIND, f"{message} Its size is set here.", sized, fix, [call, made])


def _history_of(flow: Flow, indices: Value) -> list[ast.AST]:
    """The expressions behind the indices. A loader hides its dataset from the source, so the walk enters it."""
    starts = [node for now in flow.running_nodes for node in operands(now) if flow.holds(node, indices)]
    outer = flow.running_nodes[-1:] if flow.failure.library_frame("trainer.py") else []
    return list(
        flow.upstream(*starts[:1], flow.sources.at(indices.origin), *outer, entering=("__getitem__", "__iter__"))
    )


def _counts_from_one(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return 1 in (syntax.literal(node.left), syntax.literal(node.right))
    if isinstance(node, ast.Dict | ast.List | ast.Tuple):
        numbers = [syntax.literal(each) for each in (node.values if isinstance(node, ast.Dict) else node.elts)]
        are_integers = len(numbers) > 1 and all(type(each) is int for each in numbers)
        return are_integers and set(numbers) == set(range(1, len(set(numbers)) + 1))
    if not isinstance(node, ast.Call):
        return False
    if syntax.called(node) == "enumerate":
        return syntax.literal(syntax.argument(node, 1, "start")) == 1
    first = syntax.keyword(node, "low") or (node.args[0] if len(node.args) > 1 else None)
    return syntax.called(node) in ("range", "arange", "randint", "integers") and syntax.literal(first) == 1


def _is_stored_number(node: ast.AST) -> bool:
    """A number that is stored, as opposed to a dimension, a size or a position."""
    above = syntax.parent(node)
    if isinstance(above, ast.keyword):
        return bool(re.search("value|pad|fill|default", above.arg or ""))
    if isinstance(above, ast.Call):
        return bool(re.search("fill|full|where|get$", syntax.called(above))) and node is not above.args[0]
    return isinstance(above, ast.Assign | ast.AnnAssign | ast.IfExp | ast.Dict | ast.List | ast.arguments) or (
        isinstance(above, ast.Tuple) and isinstance(syntax.parent(above), ast.Assign)
    )


def _first_use(flow: Flow, marker: ast.AST, nodes: list[ast.AST]) -> ast.AST:
    """For `VOID = 255`, the line that writes VOID into the data."""
    return next(
        (
            node
            for node in nodes
            if isinstance(node, ast.Name) and marker in flow.inputs(node) and _is_stored_number(node)
        ),
        marker,
    )


def _sizing(failure: Failure, table: Value | None) -> Location | None:
    """The line that gave the indexed tensor its size: an embedding's or a classifier's constructor, or a factory."""
    if table is None:
        return None
    if (weight := family.as_weight(failure, table)) and (link := family.registrar(weight)):
        module = family.original(link.module, failure)
        is_of_a_library = module.made and not module.users
        return located(module.made) if is_of_a_library else family.assignment(module, link.name, failure)
    if not table.grad_fn and not (failure.operator and "loss" in failure.operator.name):
        return located(table.origin)
    classes = table.shape[min(1, len(table.shape) - 1)] if table.shape else None
    flow = Flow(failure)
    calls = flow.upstream(failure.sources.at(table.origin), *flow.running_nodes)
    # The layer that is called nearest to the scores made them. Of a Sequential's layers, that is the last.
    for model in (flow.value(call.func) for call in calls if isinstance(call, ast.Call)):
        for head in reversed(model.modules() if model else ()):
            if classes in (head.scalar("out_features"), head.scalar("out_channels")) and head.made:
                return located(head.made)
    return None
