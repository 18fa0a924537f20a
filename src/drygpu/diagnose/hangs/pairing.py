"""Collectives that matched, though the ranks meant different things by them. NCCL pairs calls by order alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.cluster import Call, Cluster
from drygpu.diagnose.hangs.divergence import Divergence, divergences
from drygpu.diagnose.source.between import fork
from drygpu.diagnose.source.branches import arm, guards
from drygpu.diagnose.source.syntax import (
    Loop,
    called,
    enclosing,
    literal,
    receiver,
    scope_of,
    start,
    statement_of,
    within,
)

_FILLERS = ("zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones")


def strays(cluster: Cluster) -> Iterator[tuple[Call, Call]]:
    """The pairs from different lines that the program's shape does not explain, oldest first."""
    for one, other in pairs(cluster):
        if one.site.lines != other.site.lines and not is_deliberate(cluster, one, other):
            yield one, other


def pairs(cluster: Cluster) -> Iterator[tuple[Call, Call]]:
    for first, *rest in cluster.pairings:
        unlike = {(call.site.lines, tuple(call.labels.items())): call for call in reversed(rest)}
        yield from ((first, call) for call in reversed(unlike.values()))


def is_deliberate(cluster: Cluster, one: Call, other: Call) -> bool:
    """Each rank has an arm of its own for the one collective, or a library such as Join stands in for a rank."""
    if any(call.site.via.startswith(("Join.", "__exit__", "_GeneratorContextManager")) for call in (one, other)):
        return True
    depth = fork(one.site, other.site)
    if depth >= min(len(one.site.frames), len(other.site.frames)):
        return True
    mine, theirs = one.site.frames[depth], other.site.frames[depth]
    statement, their_statement = cluster.sources.statement(mine), cluster.sources.statement(theirs)
    if statement is None or their_statement is None or scope_of(statement) is not scope_of(their_statement):
        return True  # each rank runs a function, or a program, of its own
    for node in enclosing(statement):
        arms = {arm(node, mine.line), arm(node, theirs.line)}
        if not isinstance(node, Loop) and len(arms) == 2 and None not in arms:
            return True
    return _is_conditional(cluster, one, other) and _is_conditional(cluster, other, one)


def _is_conditional(cluster: Cluster, call: Call, other: Call) -> bool:
    """Whether the other rank has a way past this call."""
    depth = fork(call.site, other.site)
    return _in_branch(cluster, call, other, depth) or _skipped_by_jump(cluster, call, other, depth)


def _in_branch(cluster: Cluster, call: Call, other: Call, depth: int) -> bool:
    for index, frame in enumerate(call.site.frames[depth:]):
        statement = cluster.sources.statement(frame)
        for node in enclosing(statement) if statement else ():
            around_both = index == 0 and arm(node, other.site.frames[depth].line) is not None
            if isinstance(node, ast.If | ast.Match) and not around_both:
                return True
    return False


def _skipped_by_jump(cluster: Cluster, call: Call, other: Call, depth: int) -> bool:
    """`if rank == 0: ...; return`, with the other ranks' call after it."""
    statement = cluster.sources.statement(call.site.frames[depth])
    their_line = other.site.frames[depth].line
    jumps = guards(statement) if statement else ()
    return any(arm(guard, their_line) == arm(guard, start(jump)[0]) for guard, jump in jumps)


def is_filler(cluster: Cluster, call: Call) -> bool:
    """A rank that has run out of work may join in on purpose, with a constant."""
    if call.site.via or call.part.call == "barrier":
        return False
    return any(map(_is_constant, cluster.sources.candidates(call.part.origin)))


def _is_constant(made: ast.AST) -> bool:
    while called(made) in ("to", "cuda") and (inner := receiver(made)):
        made = inner
    given = next(iter(getattr(made, "args", ())), None)
    items = getattr(given, "elts", [given])
    constant = called(made) in _FILLERS or (called(made) == "tensor" and all(literal(i) is not None for i in items))
    return constant and not _is_filled_later(made)


def _is_filled_later(made: ast.AST) -> bool:
    names = {ast.unparse(target) for target in getattr(statement_of(made), "targets", ())}
    for node in within(scope_of(made)):
        written = receiver(node) if called(node) in ("add_", "copy_") else None
        if isinstance(node, ast.AugAssign):
            written = node.target
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            written = node
        if written is not None and ast.unparse(written).partition("[")[0] in names:
            return True
    return False


def slips(cluster: Cluster) -> Iterator[tuple[Divergence, Call, Call]]:
    """Earlier calls that paired up from different lines: the ranks may have diverged long before they hung."""
    for one, other in strays(cluster):
        found = divergences(cluster, cluster.ranks[one.rank], one.site, cluster.ranks[other.rank], other.site)
        if found and not is_filler(cluster, one) and not is_filler(cluster, other):
            yield found[0], one, other
