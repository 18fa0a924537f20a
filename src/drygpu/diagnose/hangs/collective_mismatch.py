"""The ranks make the same collective with different sizes, dtypes, roots or reductions."""

from __future__ import annotations

import ast

from drygpu.diagnose.cluster import Call, Cluster, Knot
from drygpu.diagnose.hangs import collective_order, pairing, scene
from drygpu.diagnose.hangs.rank_dependence import agreements
from drygpu.diagnose.reporting import Reason, line_of, located, sentence
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import shared_depth
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import called, enclosing, text, where
from drygpu.findings import Location

_KIND = "collective-mismatch"


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    """The ranks mean the same call, and differ in what they pass."""
    usual, odd = scene.disagreeing(knot)
    mine, theirs = usual.part.signature, odd.part.signature
    if not knot.mismatched or mine.operation != theirs.operation or "barrier" in (usual.part.call, odd.part.call):
        return None
    meant_to_meet = usual.site.lines == odd.site.lines or usual.peer is not None
    meant_to_meet = meant_to_meet or (pairing.is_deliberate(cluster, usual, odd) and _alike(cluster, usual, odd))
    if not meant_to_meet or any(pairing.earlier_divergences(cluster)):
        return None
    if found := collective_order.keyed_loop(cluster, usual, odd):
        loop, name = found
        message = f"The ranks go through `{text(loop.iter)}` differently: {usual.name} meets "
        message += f"{usual.labels.get(name)!r} of rank {usual.rank} with {odd.labels.get(name)!r} of rank {odd.rank}."
        cause, related = collective_order.unordered(cluster, loop), (where(loop.iter, "the loop"),)
        return Reason(collective_order.KIND, message, cause, collective_order.SORT, related)
    return _mismatch(cluster, usual, odd)


def _alike(cluster: Cluster, one: Call, other: Call) -> bool:
    """Whether calls in two arms of a branch are meant as one collective.

    They must call the same function. If the other rank's statement is in both arms, the order differs instead.
    """
    if (one.name, one.site.via) != (other.name, other.site.via):
        return False
    depth = shared_depth(one.site, other.site)
    frames = [call.site.frames[depth] for call in (one, other) if depth < len(call.site.frames)]
    statements = [cluster.sources.statement(frame) for frame in frames]
    if len(statements) < 2 or statements[0] is None or statements[1] is None:
        return True
    block = next(enclosing(statements[0]))
    twins = [
        node for node in ast.walk(block) if isinstance(node, ast.stmt) and ast.dump(node) == ast.dump(statements[1])
    ]
    return len(twins) < 2 or ast.dump(statements[0]) == ast.dump(statements[1])


def _mismatch(cluster: Cluster, usual: Call, odd: Call) -> Reason:
    mine, theirs = usual.part.signature, odd.part.signature
    if usual.part.call == "recv" or (theirs.root == odd.rank and mine.root == theirs.root):
        usual, odd, mine, theirs = odd, usual, theirs, mine  # it is the receiver's buffer that must fit
    here, unsure = line_of(odd.site), False
    if mine.root != theirs.root:
        what = f"root {mine.root} on rank {usual.rank} and {theirs.root}"
        fix = "Pass the same root, a global rank, on every rank."
    elif mine.reduction != theirs.reduction:
        what = f"{mine.reduction} on rank {usual.rank} and {theirs.reduction}"
        fix = "Pass the same ReduceOp on every rank."
    else:
        here = _made(cluster, odd) or here
        what = f"{usual.payload} on rank {usual.rank} and {odd.payload}"
        fix = "Give the tensor the same dtype on every rank: name it, do not let it be inferred."
        if mine.dtype == theirs.dtype:
            fix = "Exchange the sizes first, and then pad the tensors or size the buffers to match."
            what += f", which expects {list(theirs.expects)}," if theirs.expects else ""
            unsure = _is_sized_by_an_exchange(cluster, odd) and usual.part.origin != odd.part.origin
    message = f"{sentence(odd.title) if odd.site.via else odd.title} gets {what} on rank {odd.rank}. "
    message += "NCCL does not compare them: it hangs, or corrupts the data."
    related = (_made(cluster, usual), line_of(odd.site, "the call"))
    if unsure:
        message += " The ranks have exchanged a size, and the run does not show which tensor departs from it."
        return Reason(_KIND, message, None, "Give both tensors the shape that was exchanged.", (here, *related))
    return Reason(_KIND, message, here, fix, related)


def _is_sized_by_an_exchange(cluster: Cluster, call: Call) -> bool:
    """Whether the size of a rank's tensor comes from a variable that an earlier collective has filled."""
    uses = Flow(cluster.sources).upstream(cluster.sources.at(call.part.origin), control=True)
    names = (use for use in uses if isinstance(use, ast.Name))
    return any(syntax.end(call) < syntax.start(name) for name in names for call in agreements(name))


def _made(cluster: Cluster, call: Call) -> Location | None:
    note = f"rank {call.rank}'s tensor is made here"
    if isinstance(node := cluster.sources.at(call.part.origin), ast.expr):
        return where(_before_moves(Flow(cluster.sources), node), note)
    return located(call.part.origin, note)


def _before_moves(flow: Flow, made: ast.AST) -> ast.AST:
    """The expression that fixed a tensor's size and dtype, where `made` only copies it."""

    def copies(node: ast.AST) -> bool:
        moves = called(node) == "to" and len(flow.deciders(node)) == 1  # it has no argument but the device
        return moves or isinstance(node, ast.Name) or called(node) in ("cuda", "clone", "contiguous", "detach")

    return next((node for node in flow.upstream(made, through=copies, control=True) if not copies(node)), made)
