"""Collectives that matched, though the ranks meant different things by them. NCCL pairs calls by order alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.cluster import Call, Cluster
from drygpu.diagnose.hangs.divergence import Divergence, divergences
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import shared_depth
from drygpu.diagnose.source.branches import arm, guards

_FILLERS = ("zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones")


def unintended(cluster: Cluster) -> Iterator[tuple[Call, Call]]:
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
    depth = shared_depth(one.site, other.site)
    if depth >= min(len(one.site.frames), len(other.site.frames)):
        return True
    mine, theirs = one.site.frames[depth], other.site.frames[depth]
    statement, their_statement = cluster.sources.statement(mine), cluster.sources.statement(theirs)
    if not statement or not their_statement or syntax.scope_of(statement) is not syntax.scope_of(their_statement):
        return True  # each rank runs a function, or a program, of its own
    for node in syntax.enclosing(statement):
        arms = {arm(node, mine.line), arm(node, theirs.line)}
        if not isinstance(node, syntax.Loop) and len(arms) == 2 and None not in arms:
            return True
    return _is_conditional(cluster, one, other) and _is_conditional(cluster, other, one)


def _is_conditional(cluster: Cluster, call: Call, other: Call) -> bool:
    """Whether the other rank has a way past this call: a branch around it, or a jump before it."""
    depth = shared_depth(call.site, other.site)
    their_line = other.site.frames[depth].line
    statements = [cluster.sources.statement(frame) for frame in call.site.frames[depth:]]
    for index, statement in enumerate(statements):
        for node in syntax.enclosing(statement) if statement else ():
            around_both = index == 0 and arm(node, their_line) is not None
            if isinstance(node, ast.If | ast.Match) and not around_both:
                return True
    jumps = guards(statements[0]) if statements[0] else ()  # as in `if rank == 0: ...; return`
    return any(arm(guard, their_line) == arm(guard, syntax.first_line(jump)) for guard, jump in jumps)


def is_filler(cluster: Cluster, call: Call) -> bool:
    """A rank that has run out of work may join in on purpose, with a constant."""
    if call.site.via or call.part.call == "barrier":
        return False
    return any(map(_is_constant, cluster.sources.candidates(call.part.origin)))


def _is_constant(made: ast.AST) -> bool:
    while syntax.called(made) in ("to", "cuda") and (inner := syntax.receiver(made)):
        made = inner
    given = syntax.argument(made, 0)
    items = getattr(given, "elts", [given])
    constant = syntax.called(made) in _FILLERS or (
        syntax.called(made) == "tensor" and all(syntax.literal(i) is not None for i in items)
    )
    return constant and not _is_filled_later(made)


def _is_filled_later(made: ast.AST) -> bool:
    names = {ast.unparse(target) for target in getattr(syntax.statement_of(made), "targets", ())}
    for node in syntax.within(syntax.scope_of(made)):
        written = syntax.receiver(node) if syntax.called(node) in ("add_", "copy_") else None
        if isinstance(node, ast.AugAssign):
            written = node.target
        elif isinstance(node, ast.Subscript) and syntax.is_store(node):
            written = node
        if written is not None and ast.unparse(written).partition("[")[0] in names:
            return True
    return False


def earlier_divergences(cluster: Cluster) -> Iterator[tuple[Divergence, Call, Call]]:
    """Earlier calls that paired up from different lines: the ranks may have diverged long before they hung."""
    for one, other in unintended(cluster):
        found = divergences(cluster, cluster.ranks[one.rank], one.site, cluster.ranks[other.rank], other.site)
        if found and not is_filler(cluster, one) and not is_filler(cluster, other):
            yield found[0], one, other
