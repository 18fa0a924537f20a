"""An evaluation whose sums include the samples that a DistributedSampler repeats."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster, line_of, others
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol.observations import PaddedSum

_SUMS = ("all_reduce", "reduce")
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)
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
                    f"The DistributedSampler pads {total.samples} samples to {total.dealt}, and the evaluation adds "
                    f"up all of them. So {repeats} of the samples count{'s' * (repeats == 1)} twice, and the metric "
                    "changes with the number of GPUs."
                )
                cause = total.sampler.location()
                related = others(
                    [cause], line_of(total.loop, "the loop"), line_of(total.site, "the ranks' sums are added here")
                )
                yield Finding("padded-samples-in-metric", "warning", message, cause, None, related, _FIX, (rank.rank,))


def _sum_with_repeats(cluster: Cluster, calls: list[PaddedSum]) -> PaddedSum | None:
    """The count that a rank sends shows it. Without one, the loop must have no way to leave a sample out."""
    sums = [each for each in calls if each.call in _SUMS]
    loop = cluster.sources.statement(calls[0].loop.innermost)
    if not sums or not isinstance(loop, ast.For) or any(each.call == "backward" for each in calls):
        return None
    if counted := next((each for each in sums if each.own in each.counts), None):
        return counted
    if any(each.counts or each.call.endswith("gather") for each in calls):
        return None  # it sent its true count, or it may take the repeats out of what it gathers
    depth = len(calls[0].loop.frames) - 1
    caller = calls[0].loop.frames[depth]
    here = [each for each in sums if any(frame.function == caller.function for frame in each.site.frames[depth:][:1])]
    return None if _can_leave_out(Flow(cluster.sources), loop) else next(iter(here), None)


def _only_logs(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and syntax.called(statement.value) in ("print", "info", "debug")


def _can_leave_out(flow: Flow, loop: ast.For) -> bool:
    nodes, entered = list(ast.walk(loop)), set()
    for node in nodes:
        for function in flow.callees(node) if isinstance(node, ast.Call) else ():
            if function not in entered and function.name != "forward":
                entered.add(function)
                nodes += syntax.within(function)
    return any(
        isinstance(node, (ast.Break, ast.Continue, ast.IfExp, ast.Slice, *_ORDERS))
        or (isinstance(node, ast.If) and not all(map(_only_logs, node.body + node.orelse)))
        or syntax.called(node) in ("zip", "islice", "next", "narrow", "lt", "le", "gt", "ge")
        for node in nodes
    )
