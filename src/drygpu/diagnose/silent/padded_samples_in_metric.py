"""An evaluation whose results include the samples that a DistributedSampler repeats."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.reporting import line_of, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import between, with_callees
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol.observations import PaddedSum
from drygpu.protocol.site import CallStack

_SUMS = ("all_reduce", "reduce")
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)
_SELECTING = ("unique", "set", "dict", "narrow", "split", "index", "scatter", "masked", "take", "pop", "update", "save")
_FIX = (
    "Give each rank its samples without padding, as in sampler=range(rank, len(dataset), world_size), evaluate the "
    "model without its DDP wrapper, and reduce once after the loop."
)


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for rank in cluster.ranks.values():
        passes: dict[object, list[PaddedSum]] = {}
        for each in rank.noted(PaddedSum).values():
            passes.setdefault(each.loop.lines, []).append(each)
        for calls in passes.values():
            if total := _sum_with_repeats(cluster, calls):
                repeats = total.dealt - total.samples
                message = (
                    f"The DistributedSampler pads {total.samples} samples to {total.dealt}, and the evaluation "
                    f"uses all of them. So {repeats} of the samples count{'s' * (repeats == 1)} twice, and the metric "
                    "changes with the number of GPUs."
                )
                related = line_of(total.loop, "the loop"), line_of(total.site, "the ranks' results are joined here")
                yield warning(
                    "padded-samples-in-metric", message, total.sampler.location(), _FIX, [rank.rank], *related
                )


def _sum_with_repeats(cluster: Cluster, calls: list[PaddedSum]) -> PaddedSum | None:
    """The collective whose result includes the repeated samples.

    A rank that sends its padded count proves that. Otherwise the program must have no way to leave a sample out.
    """
    sums = [each for each in calls if each.call in _SUMS]
    loop = cluster.sources.statement(calls[0].loop.innermost)
    if not isinstance(loop, ast.For) or any(each.call == "backward" for each in calls):
        return None
    if counted := next((each for each in sums if each.own in each.counts), None):
        return counted
    flow = Flow(cluster.sources)
    if any(each.own - 1 in each.counts for each in calls) or _can_leave_out(flow, loop):
        return None
    depth = len(calls[0].loop.frames) - 1
    function = calls[0].loop.frames[depth].function
    here = [each for each in calls if any(frame.function == function for frame in each.site.frames[depth:][:1])]
    gathers = [each for each in calls if each.call not in _SUMS]
    if gathers and (any(each.site.via for each in gathers) or _can_take_out(flow, calls[0].loop)):
        return None
    return next(iter(here), None)


def _can_take_out(flow: Flow, loop: CallStack) -> bool:
    """Whether anything from the loop on could drop the repeats from what was gathered."""
    return any(
        isinstance(node, (ast.Slice, ast.Dict, ast.DictComp, ast.SetComp, ast.Delete, ast.Yield, *_ORDERS))
        or (isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant))
        or syntax.called(node).startswith(_SELECTING)
        or (isinstance(node, ast.Call) and syntax.is_library(node.func) and not _is_of_torch(node.func))
        for node in between(flow, loop, CallStack())
    )


def _is_of_torch(function: ast.AST) -> bool:
    return syntax.imported(function).partition(".")[0] == "torch"


def _only_logs(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and syntax.called(statement.value) in ("print", "info", "debug")


def _can_leave_out(flow: Flow, loop: ast.For) -> bool:
    return any(
        isinstance(node, (ast.Break, ast.Continue, ast.IfExp, ast.Slice, *_ORDERS))
        or (isinstance(node, ast.If) and not all(map(_only_logs, node.body + node.orelse)))
        or syntax.called(node) in ("zip", "islice", "next", "narrow", "lt", "le", "gt", "ge")
        for node in with_callees(flow, ast.walk(loop), but="forward")
    )
