"""Collectives that pair up wrongly, because the ranks make them in different orders."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from drygpu.diagnose.cluster import Call, Cluster
from drygpu.diagnose.hangs.divergence import choose, divergences
from drygpu.diagnose.hangs.pairing import is_deliberate, is_filler, pairs, unintended
from drygpu.diagnose.reporting import line_of, warning
from drygpu.diagnose.source.between import shared_depth
from drygpu.diagnose.source.flow import Flow, tensor_arguments
from drygpu.diagnose.source.syntax import called, calls_among, enclosing, header, text, where
from drygpu.findings import Finding, Location
from drygpu.idioms import SYMMETRIC_COLLECTIVES

SAME_CALLS = "Make the same collectives in the same order on every rank."
KIND = "collective-order"
SORT = "Go through them in the same order on every rank, such as `sorted(...)`, with the same keys everywhere."
_NEARBY = 30  # a set that is further from a loop than this many expressions has little to do with its order
# Calls whose result still is the item that was looked up.
_COPIES = "tensor as_tensor to cuda clone detach float get getattr stack mean sum".split()

Iteration = ast.For | ast.comprehension


def warnings(cluster: Cluster) -> Iterator[Finding]:
    """One at most: after the first wrong pairing, every later pairing is off as well."""
    yield from itertools.islice(itertools.chain(_swapped(cluster), _by_key(cluster), _accidental(cluster)), 1)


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


def _swapped(cluster: Cluster) -> Iterator[Finding]:
    """One rank makes calls x, y and another y, x. This holds for the two arms of a branch as well."""
    seen: dict[tuple[int, int, str, str], tuple[Call, Call]] = {}
    for one, other in pairs(cluster):
        mine, theirs = _meaning(cluster, one, other), _meaning(cluster, other, one)
        if not mine or not theirs or mine == theirs or one.part.call not in SYMMETRIC_COLLECTIVES:
            continue
        earlier = seen.get((one.rank, other.rank, theirs, mine))
        if earlier and not _take_turns(cluster, earlier, (one, other)):
            yield _finding(cluster, *earlier, "The ranks make the same collectives in a different order")
        seen[one.rank, other.rank, mine, theirs] = (one, other)


def _take_turns(cluster: Cluster, first: tuple[Call, Call], second: tuple[Call, Call]) -> bool:
    """Ranks that take turns as the root, or as the owner of something, swap arms of a branch in the right order."""
    mirrored = [call.site.lines for call in first] == [call.site.lines for call in reversed(second)]
    return first[0].part.signature.root != second[0].part.signature.root or (
        mirrored and is_deliberate(cluster, *first)
    )


def _by_key(cluster: Cluster) -> Iterator[Finding]:
    keys: dict[object, tuple[set[str], set[str]]] = {}
    for one, other in pairs(cluster):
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
                related = where(loop.iter, "the loop"), line_of(one.site, "the collective")
                yield warning(KIND, message, unordered(cluster, loop), SORT, (one.rank, other.rank), *related)


def _accidental(cluster: Cluster) -> Iterator[Finding]:
    for one, other in unintended(cluster):
        barriers = one.part.call == other.part.call == "barrier"  # nothing is exchanged, so nothing is corrupted
        same_work = bool(one.site.via) and one.site.via == other.site.via
        leads = one.part.signature.root in (one.rank, other.rank)  # a root often has code of its own
        if not (barriers or same_work or leads or is_filler(cluster, one) or is_filler(cluster, other)):
            yield _finding(cluster, one, other, "Two different collectives pair up by accident")


def _finding(cluster: Cluster, one: Call, other: Call, lead: str) -> Finding:
    found = divergences(cluster, cluster.ranks[one.rank], one.site, cluster.ranks[other.rank], other.site)
    depth = shared_depth(one.site, other.site)
    mine, theirs = (_at(call, depth, f"rank {call.rank} is here") for call in (one, other))
    best, rivals = choose(found) if found else (None, [])
    cause = best.place if best else None if found else mine
    message = f"{lead}: rank {one.rank}'s {one.title} on line {mine.line if mine else '?'} meets rank {other.rank}'s "
    message += f"{other.title} on line {theirs.line if theirs else '?'}, and each gets the other's numbers."
    message += f" {best.sentence}" if best else ""
    return warning(KIND, message, cause, SAME_CALLS, (one.rank, other.rank), *rivals, mine, theirs)


def _at(call: Call, depth: int, note: str) -> Location | None:
    return line_of(call.site._replace(frames=call.site.frames[: depth + 1]), note)


def _meaning(cluster: Cluster, call: Call, other: Call) -> str | None:
    """The source text of a call, in the outermost frame at which its stack differs from the other's."""
    frames = call.site.frames[shared_depth(call.site, other.site) :]
    return next(map(ast.unparse, calls_among(cluster.sources.on_line(frames[0]))), None) if frames else None


def _picks(cluster: Cluster, statement: ast.AST, targets: set[str]) -> bool:
    """Whether the tensor is the loop's item, or is looked up by it, as opposed to computed in a longer body."""

    def is_lookup(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id not in targets
        return not isinstance(node, ast.Call) or called(node) in _COPIES

    roots = [value for call in calls_among(header(statement)) for value in tensor_arguments(call)]
    nodes = Flow(cluster.sources).upstream(*roots, through=is_lookup, control=True)
    return any(isinstance(node, ast.Name) and node.id in targets for node in nodes)
