"""Every rank trains on the same batches."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TypeVar

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster, Standing
from drygpu.diagnose.reporting import line_of, located, warning
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import called, calls_among, header, imported, keyword, receiver, text, where
from drygpu.findings import Finding, Location
from drygpu.protocol.observations import Gradients, Inputs
from drygpu.protocol.site import CallStack, Site

Step = TypeVar("Step", Inputs, Gradients)

_OWN_SHARE = "Give each rank its own share of the data, or its own seed."
_RANDOM = ("rand", "normal", "uniform", "shuffle", "permutation", "multinomial", "choice", "sample", "integers")
_SEEDS = ("manual_seed", "manual_seed_all", "seed", "default_rng", "set_seed", "seed_everything")


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for first in cluster.ranks.values():
        groups = {each.members for each in first.noted(Inputs).values()}
        groups |= {each.members for each in first.noted(Gradients).values()}
        for members in sorted(members for members in groups if members[0] == first.rank):
            if finding := _judge(cluster, [cluster.ranks[member] for member in members], members):
                yield finding


def _judge(cluster: Cluster, ranks: list[Standing], members: tuple[int, ...]) -> Finding | None:
    inputs, gradients = _if_equal(ranks, Inputs, members), _if_equal(ranks, Gradients, members)
    has_inputs = any(each.members == members for each in ranks[0].noted(Inputs).values())
    # A fixed input, such as a graph, may come with each rank's own labels. Then the gradients must be equal too.
    if has_inputs and inputs and (gradients or len({each.checksums for each in inputs}) > 1):
        site, origin, loader = inputs[-1].site, inputs[-1].origin, inputs[-1].loader
    elif gradients and not has_inputs and not gradients[-1].by_ddp:
        site, origin, loader = gradients[-1].site, None, gradients[-1].loader
    else:
        return None
    cause, why, fix = None, "", _OWN_SHARE
    with faults.guard("explaining identical batches"):
        cause, why, fix = _source(cluster, ranks[0], site, origin, loader)
    message = f"All {len(ranks)} ranks train on identical batches, so together they do the work of one. {why}".strip()
    return warning("identical-batches", message, cause, fix, members, line_of(site, "the batch is used here"))


def _if_equal(ranks: list[Standing], kind: type[Step], members: tuple[int, ...]) -> list[Step]:
    """The first rank's steps, if every rank's checksums agree with them at every step that all have made."""
    steps = [each for each in ranks[0].noted(kind).values() if each.members == members]
    steps = [each for each in steps if all(each.key in rank.noted(kind) for rank in ranks)]
    for step in steps:
        differ = any(rank.noted(kind)[step.key].checksums != step.checksums for rank in ranks)
        if differ or not step.checksums or None in step.checksums:
            return []
    return steps


def _source(
    cluster: Cluster, rank: Standing, site: CallStack, origin: Site | None, loader: CallStack | None
) -> tuple[Location | None, str, str]:
    flow = Flow(cluster.sources)
    if loader is not None and loader.frames:
        nodes = list(flow.upstream(*cluster.sources.on_line(loader.frames[-1])))
        if sampler := next((node for node in nodes if called(node) == "DistributedSampler"), None):
            why = "The sampler is given the same rank, or a world of one, everywhere."
            return where(sampler), why, "Let DistributedSampler take its rank and num_replicas from the process group."
        made = next((node for node in nodes if called(node) == "DataLoader"), None)
        why = "Its loader deals every rank the same samples, in the same order."
        fix = "Give the DataLoader a DistributedSampler, or shard an iterable data set by rank."
        return where(made) if made else line_of(loader), why, fix
    made = cluster.sources.at(origin) if origin else cluster.sources.statement(site.innermost)
    nodes = list(flow.upstream(*([made] if isinstance(made, ast.expr) else header(made)), control=True))
    draws = [node for node in nodes if called(node).startswith(_RANDOM)]
    # Batches that are cut from one data set lack a shard. Only those that are drawn afresh lack a seed.
    sliced = next((node for node in nodes if _is_cut(flow, node, draws)), None)
    if sliced is None and draws and (seed := _seed(rank, flow, draws[0])):
        why = f"`{text(seed)}` is the same seed on every rank."
        return where(seed), why, "Add the rank to the seed that draws the data."
    return where(sliced) if sliced else located(origin), "", _OWN_SHARE


def _is_cut(flow: Flow, node: ast.AST, draws: list[ast.AST]) -> bool:
    """Whether a node takes a part of a tensor, by indices that none of the draws goes into."""
    if isinstance(node, ast.Subscript):
        return set(draws).isdisjoint(flow.upstream(node.slice))
    return called(node) in ("split", "chunk")


def _seed(rank: Standing, flow: Flow, draw: ast.AST) -> ast.AST | None:
    """The call that seeded the generator of a draw: its own, or else torch's, as the run saw it."""
    own = flow.upstream(keyword(draw, "generator"), receiver(draw))
    if seed := next((node for node in own if called(node) in _SEEDS), None):
        return seed
    function = imported(getattr(draw, "func", None))
    if not function.startswith(("numpy.", "random.")):
        nodes = [node for line in rank.switched("seed")[-1:] for node in flow.sources.on_line(line)]
        return next(iter(calls_among(nodes)), None)
    home = function.rpartition(".")[0]
    seeds = [call for call in flow.sources.calls("seed") if imported(call.func) == f"{home}.seed"]
    return seeds[0] if len(seeds) == 1 else None
