"""DDP replicas whose weights drift apart. The drift is measured; the watchers' suspects only say why."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping

from drygpu.diagnose import faults
from drygpu.diagnose.cluster import Cluster, Standing, line_of, others
from drygpu.diagnose.failure import located
from drygpu.diagnose.hangs.rank_dependence import dependence, rank_use
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import (
    called,
    class_of,
    enclosing,
    keyword,
    literal,
    receiver,
    scope_of,
    start,
    text,
    where,
)
from drygpu.findings import Finding, Location
from drygpu.protocol.observations import Replica, Suspect, Weights
from drygpu.protocol.wire import Site

_SAME_CHANGES = "After the wrap, change the weights and the gradients in the same way on every rank."
_UPDATES = ("load_state_dict", "step", "clip_grad_norm_", "clip_grad_value_", "copy_", "mul_", "add_", "clamp_")
_RESETS = ("reset_parameters", "apply", "normal_", "uniform_", "trunc_normal_", "orthogonal_", "xavier_uniform_")
_RESETS += ("xavier_normal_", "kaiming_uniform_", "kaiming_normal_")  # type: ignore[assignment]
_OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for first in cluster.ranks.values():
        for key, members, site in first.noted(Replica).values():
            ranks = [cluster.ranks[member] for member in members]
            if members[0] == first.rank and (drifted := _drifted(ranks, key)):
                yield _finding(cluster, ranks, key, site, drifted)


def _drifted(ranks: list[Standing], key: object) -> list[str]:
    """The parameters that differ at the last moment that all ranks reached, and were never brought back together."""
    suspected = all(_suspects(rank, key) for rank in ranks)
    moments = [moment for moment in ranks[0].noted(Weights) if moment[0] == key]
    moments = [moment for moment in moments if all(moment in rank.noted(Weights) for rank in ranks)]
    history = [_differing([rank.noted(Weights)[moment].checksums for rank in ranks]) for moment in moments]
    streak = history[-1:] if suspected else history[-2:]
    if len(streak) < (1 if suspected else 2):
        return []
    lasting = [name for name in streak[-1] if name in streak[0]]
    since = {name: next(index for index, names in enumerate(history) if name in names) for name in lasting}
    return [name for name in lasting if all(name in names for names in history[since[name] :])]


def _differing(sums: list[Mapping[str, int | None]]) -> dict[str, None]:
    return {name: None for name in sums[0] if len({each.get(name) for each in sums} - {None}) > 1}


def _suspects(rank: Standing, key: object) -> dict[str, Suspect]:
    return {each.what: each for each in rank.noted(Suspect).values() if each.model == key}


def _finding(cluster: Cluster, ranks: list[Standing], key: object, wrap: Site, drifted: list[str]) -> Finding:
    suspects = {what: facts for rank in reversed(ranks) for what, facts in _suspects(rank, key).items()}
    kind, cause, why, fix = "replicas-diverge", None, "", _SAME_CHANGES
    with faults.guard("explaining why replicas drift apart"):
        kind, cause, why, fix = _reason(cluster, suspects, wrap, drifted)
    some = drifted[0] + (f" and {len(drifted) - 1} more parameters differ" if len(drifted) > 1 else " differs")
    message = f"{why}. {some} between the ranks." if why else f"The replicas drift apart: {some} between the ranks."
    related = others([cause], line_of(wrap, "DDP wraps the model here"))
    return Finding(kind, "warning", message, cause, None, related, fix, tuple(rank.rank for rank in ranks))


def _reason(
    cluster: Cluster, suspects: dict[str, Suspect], wrap: Site, drifted: list[str]
) -> tuple[str, Location | None, str, str]:
    """The kind, the cause, what happens there and the fix."""
    kind, cause, fix = "replicas-diverge", None, _SAME_CHANGES
    if "added" in suspects and suspects["added"].parameter in drifted:
        name, origin = suspects["added"].parameter, suspects["added"].origin
        kind, cause = "parameter-after-wrap", located(origin)
        why, fix = (
            f"{name} was added after DDP wrapped the model, so its gradient is never averaged",
            "Add it before the wrap, or wrap again.",
        )
    elif "unfrozen" in suspects and suspects["unfrozen"].parameter in drifted:
        kind, cause = "parameter-after-wrap", _unfreezing(cluster)
        why = (
            f"{suspects['unfrozen'].parameter} was frozen when DDP wrapped the model, so its gradient is never averaged"
        )
        fix = "Wrap the model again after unfreezing, or wrap it unfrozen and leave the parameter out of the optimizer."
    elif "no_sync" in suspects:
        cause = _no_sync(cluster, suspects["no_sync"].site)
        why = "Every forward pass before the optimizer's step runs under no_sync, so the gradients are never averaged"
        fix = "Run the last forward and backward pass of each step outside no_sync."
    else:
        bypass = _bypass(cluster, suspects["bypass"].site, suspects["bypass"].classes) if "bypass" in suspects else None
        bypass = bypass or (_unhooked_bypass(cluster) if "idle" in suspects else None)
        cause, why = (None, "") if bypass else _rank_local_change(cluster, wrap)
        if not cause and (bypass or "idle" in suspects):
            kind, cause = "forward-bypasses-ddp", bypass or line_of(wrap)
            why = "The forward pass goes to the inner module and not through DDP, so the gradients are never averaged"
            fix = "Call the DDP wrapper itself in training, and keep `.module` for evaluation and saving."
    return kind, cause, why, fix


def _bypass(cluster: Cluster, site: Site, classes: tuple[str, ...]) -> Location | None:
    """The innermost line that is not in one of the model's own methods."""
    for frame in reversed(site.frames):
        statement = cluster.sources.at(frame[:2])
        if statement is None or getattr(class_of(statement), "name", None) not in classes:
            return Location(frame.file, frame.line)
    return line_of(site)


def _unhooked_bypass(cluster: Cluster) -> Location | None:
    """No hook saw the call, so look for one behind a backward pass that names `.module` or `.forward`."""
    losses = filter(None, map(receiver, cluster.sources.calls("backward")))

    def goes_round(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and bool(
            re.search(r"\.(module|forward)\b", ast.unparse(node.func).rpartition(")")[2])
        )

    nodes = Flow(cluster.sources).upstream(*losses)
    return next((where(node) for node in nodes if goes_round(node)), None)


def _no_sync(cluster: Cluster, site: Site) -> Location | None:
    statements = filter(None, (cluster.sources.at(frame[:2]) for frame in reversed(site.frames)))
    blocks = (above for statement in statements for above in enclosing(statement) if isinstance(above, ast.With))
    return next((where(block) for block in blocks if "no_sync" in text(block, 200)), line_of(site))


def _unfreezing(cluster: Cluster) -> Location | None:
    for node in cluster.sources.nodes("requires_grad"):
        if called(node) == "requires_grad_" and isinstance(node, ast.Call):
            value = next(iter(node.args), None) or keyword(node, "requires_grad")
        elif isinstance(node, ast.Assign) and text(node.targets[0], 200).endswith(".requires_grad"):
            value = node.value
        else:
            continue
        if literal(value) is not False:
            return where(node)
    return None


def _rank_local_change(cluster: Cluster, wrap: Site) -> tuple[Location | None, str]:
    flow = Flow(cluster.sources)
    wrapping = [node for frame in wrap.frames if (node := cluster.sources.at(frame[:2]))]

    def order(call: ast.AST) -> int:
        """1 if it is after the wrap, -1 if before, and 0 if it is in another function."""
        near = (statement for statement in wrapping if scope_of(statement) is scope_of(call))
        return next((1 if start(call) > start(statement) else -1 for statement in near), 0)

    for call in (call for call in cluster.sources.calls(*_UPDATES) if order(call) >= 0):
        for branch in (above for above in enclosing(call) if isinstance(above, ast.If)):
            if dependence(flow, branch.test) in ("rank", "data"):
                why = f"`{text(call)}` runs only where `{text(branch.test)}` lets it"
                return where(branch), f"{why}, and DDP copies no weights after the wrap"
    for call in cluster.sources.calls(*_RESETS):
        if order(call) > 0:
            return where(
                call
            ), f"`{text(call)}` draws other numbers on each rank, and DDP copies no weights after the wrap"
    for call in cluster.sources.calls(*_OPTIMIZERS):
        if use := rank_use(flow, *call.args[1:], *(given.value for given in call.keywords if given.arg != "params")):
            return where(use), "The optimizer's settings depend on the rank"
    return None, ""
