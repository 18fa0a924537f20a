"""Collectives that matched, though the ranks meant different things by them. NCCL pairs calls by order alone."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from drygpu.diagnose.cluster import Call, Cluster, line_of, others
from drygpu.diagnose.hangs.divergence import arm, choose, divergences, fork, guards
from drygpu.diagnose.source.flow import Flow, tensor_arguments
from drygpu.diagnose.source.syntax import (
    Loop,
    called,
    enclosing,
    header,
    literal,
    receiver,
    scope_of,
    start,
    statement_of,
    text,
    where,
    within,
)
from drygpu.findings import Finding, Location
from drygpu.idioms import SYMMETRIC_COLLECTIVES

Iteration = ast.For | ast.comprehension

KIND = "collective-order"
SORT = "Go through them in the same order on every rank, such as `sorted(...)`, with the same keys everywhere."
_NEARBY = 30  # a set that is further from a loop than this many expressions has little to do with its order
_FILLERS = ("zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones")


def warnings(cluster: Cluster) -> Iterator[Finding]:
    """One at most: after the first slip, every later pairing is off as well."""
    yield from itertools.islice(itertools.chain(_swapped(cluster), _by_key(cluster), _accidental(cluster)), 1)


def strays(cluster: Cluster) -> Iterator[tuple[Call, Call]]:
    """The pairs from different lines that the program's shape does not explain, oldest first."""
    for one, other in _pairs(cluster):
        if one.site.lines != other.site.lines and not is_deliberate(cluster, one, other):
            yield one, other


def keyed_loop(cluster: Cluster, one: Call, other: Call) -> tuple[Iteration, str] | None:
    """The loop whose variable picks the tensor of a call, if it holds a different string on the two ranks."""
    if one.site.lines != other.site.lines:
        return None
    for frame in reversed(one.site.frames[-3:]):
        statement = cluster.sources.statement(frame)
        for loop in (*header(statement), *enclosing(statement)) if statement else ():
            if not isinstance(loop, ast.For | ast.comprehension):
                continue
            targets = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
            differing = [name for name in targets if one.labels.get(name, "") != other.labels.get(name, "")]
            if differing and statement and _picks(cluster, statement, targets):
                return loop, differing[0]
    return None


def unordered(cluster: Cluster, loop: Iteration) -> Location:
    """Where a loop's order is lost: the set or folder listing behind it, or else the loop."""
    for node in itertools.islice(Flow(cluster.sources).upstream(loop.iter, control=True), _NEARBY):
        if isinstance(node, ast.Set | ast.SetComp) or called(node) in ("set", "frozenset", "listdir", "glob"):
            return where(node, "its order differs from process to process")
    return where(loop.iter)


def _pairs(cluster: Cluster) -> Iterator[tuple[Call, Call]]:
    for first, *rest in cluster.pairings:
        unlike = {(call.site.lines, tuple(call.labels.items())): call for call in reversed(rest)}
        yield from ((first, call) for call in reversed(unlike.values()))


def _swapped(cluster: Cluster) -> Iterator[Finding]:
    """One rank makes calls x, y and another y, x. This holds for the two arms of a branch as well."""
    seen: dict[tuple[int, int, str, str], tuple[Call, Call]] = {}
    for one, other in _pairs(cluster):
        mine, theirs = _meaning(cluster, one, other), _meaning(cluster, other, one)
        if not mine or not theirs or mine == theirs or one.part.call not in SYMMETRIC_COLLECTIVES:
            continue
        earlier = seen.get((one.rank, other.rank, theirs, mine))
        if earlier and not _take_turns(cluster, earlier, (one, other)):
            yield _finding(cluster, *earlier, "The ranks make the same collectives in a different order")
        seen[one.rank, other.rank, mine, theirs] = (one, other)


def _take_turns(cluster: Cluster, first: tuple[Call, Call], second: tuple[Call, Call]) -> bool:
    """Ranks that take turns as the root, or as the owner of something, swap sides without swapping calls."""
    mirrored = [call.site.lines for call in first] == [call.site.lines for call in reversed(second)]
    return first[0].part.signature.root != second[0].part.signature.root or (
        mirrored and is_deliberate(cluster, *first)
    )


def _by_key(cluster: Cluster) -> Iterator[Finding]:
    keys: dict[object, tuple[set[str], set[str]]] = {}
    for one, other in _pairs(cluster):
        if one.part.call in SYMMETRIC_COLLECTIVES and (found := keyed_loop(cluster, one, other)):
            loop, name = found
            mine, theirs = keys.setdefault((loop, one.rank, other.rank), (set(), set()))
            mine.add(one.labels.get(name, ""))
            theirs.add(other.labels.get(name, ""))
            if mine & theirs:  # else each rank has keys of its own, such as its shard's files
                message = (
                    f"The ranks go through `{text(loop.iter)}` in different orders, so {one.name} combines "
                    f"{one.labels.get(name)!r} of rank {one.rank} with {other.labels.get(name)!r} of rank {other.rank}."
                )
                cause = unordered(cluster, loop)
                related = others([cause], where(loop.iter, "the loop"), line_of(one.site, "the collective"))
                yield Finding(KIND, "warning", message, cause, None, related, SORT, (one.rank, other.rank))


def _accidental(cluster: Cluster) -> Iterator[Finding]:
    for one, other in strays(cluster):
        barriers = one.part.call == other.part.call == "barrier"  # nothing is exchanged, so nothing is corrupted
        same_work = bool(one.site.via) and one.site.via == other.site.via
        leads = one.part.signature.root in (one.rank, other.rank)  # a root often has code of its own
        if not (barriers or same_work or leads or is_filler(cluster, one) or is_filler(cluster, other)):
            yield _finding(cluster, one, other, "Two different collectives pair up by accident")


def _finding(cluster: Cluster, one: Call, other: Call, lead: str) -> Finding:
    found = divergences(cluster, cluster.ranks[one.rank], one.site, cluster.ranks[other.rank], other.site)
    depth = fork(one.site, other.site)
    mine, theirs = (_at(call, depth, f"rank {call.rank} is here") for call in (one, other))
    best, rivals = choose(found) if found else (None, [])
    cause = best.place if best else None if found else mine
    message = f"{lead}: rank {one.rank}'s {one.title} on line {mine.line if mine else '?'} meets rank {other.rank}'s "
    message += f"{other.title} on line {theirs.line if theirs else '?'}, and each gets the other's numbers."
    message += f" {best.sentence}" if best else ""
    fix = "Make the same collectives in the same order on every rank."
    related = others([cause], *rivals, mine, theirs)
    return Finding(KIND, "warning", message, cause, None, related, fix, (one.rank, other.rank))


def _at(call: Call, depth: int, note: str) -> Location | None:
    return line_of(call.site._replace(frames=call.site.frames[: depth + 1]), note)


def _meaning(cluster: Cluster, call: Call, other: Call) -> str | None:
    """The source of a call, at the frame where its stack leaves the other's."""
    frames = call.site.frames[fork(call.site, other.site) :]
    nodes = header(cluster.sources.statement(frames[0])) if frames else ()
    return next((ast.unparse(node) for node in nodes if isinstance(node, ast.Call)), None)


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


def _picks(cluster: Cluster, statement: ast.AST, targets: set[str]) -> bool:
    """Whether the tensor is the loop's item, or is looked up by it, as opposed to computed in a longer body."""

    def is_lookup(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id not in targets
        copies = (
            "tensor",
            "as_tensor",
            "to",
            "cuda",
            "clone",
            "detach",
            "float",
            "get",
            "getattr",
            "stack",
            "mean",
            "sum",
        )
        return not isinstance(node, ast.Call) or called(node) in copies

    roots = [value for node in header(statement) if isinstance(node, ast.Call) for value in tensor_arguments(node)]
    nodes = Flow(cluster.sources).upstream(*roots, through=is_lookup, control=True)
    return any(isinstance(node, ast.Name) and node.id in targets for node in nodes)
