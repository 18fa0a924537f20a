"""Copies of weights, or learning rates, that drift apart.

The drift is measured. Under DDP its reason can make the kind parameter-after-wrap or forward-bypasses-ddp.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster, Standing
from drygpu.diagnose.reporting import line_of, located, warning
from drygpu.diagnose.silent import first_difference
from drygpu.diagnose.silent.first_difference import Difference
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import between
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding, Location
from drygpu.protocol.observations import Replica, Suspect, Weights
from drygpu.protocol.site import CallStack

_SAME_CHANGES = "After the wrap, change the weights and the gradients in the same way on every rank."
_SAME_RATES = "Step the scheduler on every rank, and all_reduce any value that it is given."
_SAME_START = "Use the same seed on every rank while the model is built, or broadcast the weights from one rank."
_NOTES = {"DDP": "DDP wraps the model here", "by hand": "the gradients are summed here"}
_SUM_GRADIENTS = (
    "all_reduce this parameter's gradient over the tensor-parallel group before each step, or give it a place in "
    "the plan, as SequenceParallel does for a norm."
)


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for first in cluster.ranks.values():
        for noted in first.noted(Replica).values():
            replica = noted._replace(members=tuple(each for each in noted.members if each in cluster.ranks))  # that ran
            if replica.members[0] != first.rank:
                continue
            ranks = [cluster.ranks[member] for member in replica.members]
            if drifted := _drifted(ranks, replica.key):
                yield _finding(cluster, ranks, replica, drifted)
            elif moments := _until_rates_differ(_moments(ranks, replica.key)):
                yield _of_rates(cluster, replica, moments)


def _until_rates_differ(moments: list[list[Weights]]) -> list[list[Weights]]:
    """The steps up to the first at which the learning rates differ, if they still differ at the last two.

    Sharded weights have no copies that could drift, so only the rates show this.
    """
    steps = [moment for moment in moments if moment[0].rates and len({len(each.rates) for each in moment}) == 1]
    differ = [len({frozenset(each.rates) for each in moment}) > 1 for moment in steps]
    return steps[: differ.index(True) + 1] if differ[-2:] == [True, True] else []


def _of_rates(cluster: Cluster, replica: Replica, moments: list[list[Weights]]) -> Finding:
    found = Difference("The optimizer's settings differ by rank", None)
    with faults.guard("explaining why learning rates differ"):
        found = first_difference.of_settings(Flow(cluster.sources), replica.site, moments)
    rates = {each.rates: rank for rank, each in reversed(list(zip(replica.members, moments[-1], strict=True)))}
    shown = sorted((rank, ", ".join(f"{rate:g}" for rate in dict.fromkeys(each))) for each, rank in rates.items())
    said = " and ".join(f"{text} on rank {rank}" for rank, text in shown[:2])
    message = f"{found.why}. The learning rate of one model is {said}."
    return warning("replicas-diverge", message, found.cause, _SAME_RATES, replica.members, *found.related)


def _drifted(ranks: list[Standing], key: object) -> list[str]:
    """The parameters that differ at the last moment that all ranks reached, and were never brought back together."""
    suspected = all(_suspects(rank, key) for rank in ranks)
    history = list(map(_differing, _moments(ranks, key)))
    # One difference may be repaired in the next step, so it takes two, unless a reason for it was seen too.
    streak = history[-1:] if suspected else history[-2:]
    if len(streak) < (1 if suspected else 2):
        return []
    lasting = [name for name in streak[-1] if name in streak[0]]
    since = {name: next(index for index, names in enumerate(history) if name in names) for name in lasting}
    return [name for name in lasting if all(name in names for names in history[since[name] :])]


def _moments(ranks: list[Standing], key: object) -> list[list[Weights]]:
    """Every rank's checksums, at each step that they all have reached."""
    moments = [each.key for each in ranks[0].noted(Weights).values() if each.model == key]
    shared = [moment for moment in moments if all(moment in rank.noted(Weights) for rank in ranks)]
    return [[rank.noted(Weights)[moment] for rank in ranks] for moment in shared]


def _differing(moment: list[Weights]) -> dict[str, None]:
    sums = [each.checksums for each in moment]
    return {name: None for name in sums[0] if len({each.get(name) for each in sums} - {None}) > 1}


def _suspects(rank: Standing, key: object) -> dict[str, Suspect]:
    return {each.what: each for each in rank.noted(Suspect).values() if each.model == key}


def _finding(cluster: Cluster, ranks: list[Standing], replica: Replica, drifted: list[str]) -> Finding:
    key, _, wrap, how = replica
    suspects = {what: facts for rank in reversed(ranks) for what, facts in _suspects(rank, key).items()}
    kind, fix, found = "replicas-diverge", _SAME_CHANGES, Difference("", None)
    with faults.guard("explaining why replicas drift apart"):
        flow, moments = Flow(cluster.sources), _moments(ranks, key)
        if how == "DDP":
            kind, found, fix = _reason(flow, suspects, wrap, moments, drifted)
        else:
            found, fix = _reason_outside_ddp(flow, replica, _until_first(moments, drifted[0]), drifted[0])
    more = drifted[1] if len(drifted) == 2 else f"{len(drifted) - 1} more parameters"
    some = drifted[0] + (f" and {more} differ" if len(drifted) > 1 else " differs")
    lead = f"{found.why}." if found.why else "The replicas drift apart:"
    note = _NOTES.get(how, "the model is spread over the ranks here")
    message = f"{lead} {some} between the ranks."
    return warning(kind, message, found.cause, fix, replica.members, *found.related, line_of(wrap, note))


def _until_first(moments: list[list[Weights]], name: str) -> list[list[Weights]]:
    return moments[: 1 + next(place for place, moment in enumerate(moments) if name in _differing(moment))]


def _reason_outside_ddp(
    flow: Flow, replica: Replica, moments: list[list[Weights]], name: str
) -> tuple[Difference, str]:
    """Unlike DDP, these broadcast no weights, and tensor parallelism sums no gradient that its plan leaves out."""
    found = first_difference.explain(flow, replica.site, moments, name)
    if len(moments) == 1:
        why = "The ranks start from different weights, and nothing copies them from one rank to the others"
        written = moments[0][0].writers.get(name) if replica.how == "by hand" else None
        cause = found.cause or (written.location() if written else line_of(replica.site))
        return Difference(why, cause, found.related), _SAME_START
    if replica.how == "tensor parallel" and found.what == "gradients" and not found.cause:
        why = (
            "The tensor-parallel plan leaves out a parameter whose gradient is not the same on every rank, as when "
            "each rank applies it to its own heads, and nothing adds those gradients up"
        )
        return Difference(why, line_of(replica.site)), _SUM_GRADIENTS
    return found, _SAME_RATES if found.what == "settings" else _SAME_CHANGES


def _reason(
    flow: Flow, suspects: dict[str, Suspect], wrap: CallStack, moments: list[list[Weights]], drifted: list[str]
) -> tuple[str, Difference, str]:
    """The kind, what happens where, and the fix."""
    if (added := suspects.get("added")) and added.parameter in drifted:
        why = f"{added.parameter} was added after DDP wrapped the model, so its gradient is never averaged"
        return "parameter-after-wrap", Difference(why, located(added.origin)), "Add it before the wrap, or wrap again."
    if (unfrozen := suspects.get("unfrozen")) and unfrozen.parameter in drifted:
        why = f"{unfrozen.parameter} was frozen when DDP wrapped the model, so its gradient is never averaged"
        fix = "Wrap the model again after unfreezing, or wrap it unfrozen and leave the parameter out of the optimizer."
        reached = {**between(flow, wrap, unfrozen.site), **between(flow, unfrozen.site, unfrozen.site)}
        return (
            "parameter-after-wrap",
            Difference(why, *syntax.sole([node for node in reached if _unfreezes(node)], "this unfreezes")),
            fix,
        )
    if "no_sync" in suspects:
        why = "Every forward pass before the optimizer's step runs under no_sync, so the gradients are never averaged"
        fix = "Run the last forward and backward pass of each step outside no_sync."
        return "replicas-diverge", Difference(why, _no_sync(flow, suspects["no_sync"].site)), fix
    bypass = _bypass(flow, suspects["bypass"].site, suspects["bypass"].classes) if "bypass" in suspects else None
    bypass = bypass or (_unhooked_bypass(flow, moments[-1][0].backward) if "idle" in suspects else None)
    if not bypass:
        found = first_difference.explain(flow, wrap, _until_first(moments, drifted[0]), drifted[0])
        if "idle" not in suspects or (found.cause and not moments[-1][0].backward.frames):
            return "replicas-diverge", found, _SAME_RATES if found.what == "settings" else _SAME_CHANGES
    why = "The forward pass goes to the inner module and not through DDP, so the gradients are never averaged"
    fix = "Call the DDP wrapper itself in training, and keep `.module` for evaluation and saving."
    return "forward-bypasses-ddp", Difference(why, bypass or line_of(wrap)), fix


def _bypass(flow: Flow, site: CallStack, classes: tuple[str, ...]) -> Location | None:
    """The innermost line that is not in one of the model's own methods."""
    for frame in reversed(site.frames):
        statement = flow.sources.statement(frame)
        if statement is None or getattr(syntax.class_of(statement), "name", None) not in classes:
            return Location(frame.file, frame.line)
    return line_of(site)


def _unhooked_bypass(flow: Flow, backward: CallStack) -> Location | None:
    """No hook saw the call, so look behind the backward pass for one that names `.module` or `.forward`."""

    def goes_round(node: ast.AST) -> bool:
        callee = ast.unparse(node.func).rpartition(")")[2] if isinstance(node, ast.Call) else ""
        return bool(re.search(r"\.(module|forward)\b", callee))

    nodes = flow.upstream(*flow.sources.on_line(backward.innermost))
    return syntax.only_line(node for node in nodes if goes_round(node))


def _no_sync(flow: Flow, site: CallStack) -> Location | None:
    statements = flow.sources.statements(site)
    blocks = (above for statement in statements for above in syntax.enclosing(statement) if isinstance(above, ast.With))
    return next((syntax.where(block) for block in blocks if "no_sync" in syntax.text(block, 200)), line_of(site))


def _unfreezes(node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return syntax.word(node.targets[0]) == "requires_grad" and syntax.literal(node.value) is not False
    given = syntax.argument(node, 0, "requires_grad")
    return syntax.called(node) == "requires_grad_" and syntax.literal(given) is not False
