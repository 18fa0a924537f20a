"""The ranks went different ways before a collective. If a loop's length is why, the kind is uneven-steps."""

from __future__ import annotations

import ast
import itertools

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.hangs import collective_order, pairing, scene
from drygpu.diagnose.hangs.collective_order import SAME_CALLS
from drygpu.diagnose.hangs.divergence import SOME_RANKS, choose, divergences
from drygpu.diagnose.reporting import Reason, line_of
from drygpu.diagnose.source.between import shared_depth
from drygpu.diagnose.source.syntax import called, enclosing, header


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    call = knot.calls[0]
    one, other = cluster.ranks[call.rank], cluster.ranks[scene.absentee(cluster, knot)]
    if knot.mismatched:
        call, theirs = scene.disagreeing(knot)
        one, other = cluster.ranks[call.rank], cluster.ranks[theirs.rank]
    at = one.position if one.call and one.call.part is call.part else call.site
    found = divergences(cluster, one, at, other, other.position)
    message = scene.describe(cluster, knot)
    related = [line_of(other.position, f"rank {other.rank} {'is' if other.call else 'left'} here")]
    for earlier, *calls in itertools.islice(pairing.earlier_divergences(cluster), 1):
        if not found or earlier.score >= found[0].score or earlier.is_strong:
            found = [earlier, *found]
            related += [line_of(each.site, f"earlier, rank {each.rank} paired up from here") for each in calls]
    if not found:
        return _unexplained(cluster, call, other.rank, message)
    best, rivals = choose(found)
    if best is None:
        message += " Several places can send the ranks different ways, and the run does not show which one did."
        return Reason(found[0].kind, message, None, SAME_CALLS, (*rivals, *related))
    kind = collective_order.KIND if _makes_it_later(cluster, call, other.rank) else best.kind
    fix = SAME_CALLS if kind == collective_order.KIND else best.fix
    if call.site.via.startswith("DistributedDataParallel.") and kind == SOME_RANKS and call.part.call == "broadcast":
        fix = "DDP's forward is a collective too: call it on every rank, or use `model.module` on one rank alone."
    return Reason(kind, f"{message} {best.sentence}", best.place, fix, (best.via, *related, *rivals))


def _makes_it_later(cluster: Cluster, call: Call, rank: int) -> bool:
    """Whether the other rank's arm of the branch holds the same call, further down."""
    theirs = cluster.ranks[rank].call
    if theirs is None or (depth := shared_depth(call.site, theirs.site)) >= min(
        len(call.site.frames), len(theirs.site.frames)
    ):
        return False
    mine, statement = (cluster.sources.statement(each.site.frames[depth]) for each in (call, theirs))
    block = next(enclosing(statement), None) if statement else None
    if mine is None or not isinstance(block, ast.If) or not any(called(node) for node in header(mine)):
        return False
    arm = block.body if statement in block.body else block.orelse
    return any(ast.dump(later) == ast.dump(mine) for later in arm if later is not statement)


def _unexplained(cluster: Cluster, call: Call, rank: int, message: str) -> Reason | None:
    """For when no branch or loop explains the hang. If the other rank has never made the call, that is the cause."""
    theirs = cluster.ranks[rank]
    if call.site.lines == theirs.position.lines and theirs.call and theirs.call.part.channel != call.part.channel:
        message += " They make the same call on different groups."
        return Reason("collective-mismatch", message, line_of(call.site), "Pass the same group on each of its members.")
    if call.site.lines in theirs.visited:
        return None
    depth = min(shared_depth(call.site, theirs.position), len(call.site.frames) - 1) if theirs.position.frames else None
    frames = call.site.frames if depth is None else call.site.frames[: depth + 1]
    cause = line_of(call.site._replace(frames=frames), f"rank {rank} never comes here")
    return Reason(SOME_RANKS, message, cause, "Make this call on every rank of the group.")
