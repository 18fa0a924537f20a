"""Where two ranks diverged: of the branches, jumps and loops between them, the one that the evidence supports best."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from drygpu.diagnose.cluster import Cluster, Standing
from drygpu.diagnose.hangs.rank_dependence import dependence, evaluate, is_rank, rank_use
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import shared_depth
from drygpu.diagnose.source.branches import arm, guards
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location
from drygpu.idioms import ON_ONE_RANK
from drygpu.protocol.observations import LoaderEnded, LoaderReached
from drygpu.protocol.site import Caller, CallStack, Site

SOME_RANKS, UNEVEN = "collective-on-some-ranks", "uneven-steps"

# How well each sort of evidence supports a cause. What was measured beats what the source merely allows.
_SEEN = 100  # the two ranks were seen to differ here
_RANK = 90  # a test of the rank guards a call that the other rank has never made
_DATA = 70  # a test of a value that each rank computes for itself
_SWALLOWED = 65  # a handler that skips the call; errors are rarer than differing values
_RANK_IN_LENGTH = 60  # the rank goes into a loop's length, which may still come out equal
_POSSIBLE = 55  # a test of the rank, which the other rank has passed before
_DATA_IN_LENGTH = 30  # nearly every loop runs over data, so this wins only when nothing else is there
_UNLIKELY = 20  # a test of a value that a collective has made equal
_SHARED = 15  # taken off for a branch or loop that both ranks are still inside, which has not separated them yet
_CLEAR_LEAD = 10  # of two guesses that are closer than this, neither is named

_EVERY_RANK = "Make the call on every rank of the group, and keep only what follows from it under the condition."
_AGREE = "Let the ranks agree first: all_reduce or broadcast the value, and then test it on every rank."
_EVEN = "Give every rank the same number of steps (DistributedSampler, or drop or pad the rest), or use `model.join()`."
_UNDECORATE = "Move the collective out of the decorated function, so that every rank makes it."
_RERAISE = "Let the error end the job, or all_reduce a flag so that every rank skips the same calls."


@dataclass(frozen=True)
class Divergence:
    score: int
    kind: str
    place: Location
    why: str
    fix: str
    via: Location | None = None  # the loop or test that acts on what `place` decides
    measured: bool = False
    construct: ast.AST | None = None

    @property
    def sentence(self) -> str:
        return f"They diverge because {self.why}." if self.measured else f"The likely reason is that {self.why}."

    @property
    def is_strong(self) -> bool:
        return self.score >= _DATA


def choose(found: list[Divergence]) -> tuple[Divergence | None, list[Location]]:
    """The candidate that stands out, if one does, and the places of the others that come close."""
    best = found[0]
    close = [each for each in found if each.score > best.score - _CLEAR_LEAD]
    rivals = [each for each in close if each.place != best.place and not _are_nested(each, best)]
    in_doubt = rivals and not best.measured and best.score < _RANK
    places = [Location(each.place.file, each.place.line, each.why) for each in close]
    return None if in_doubt else best, places


def _are_nested(one: Divergence, other: Divergence) -> bool:
    """A test inside another test guards the same call, so the two are one candidate."""
    if not isinstance(one.construct, ast.If) or not isinstance(other.construct, ast.If):
        return False
    return one.construct in syntax.enclosing(other.construct) or other.construct in syntax.enclosing(one.construct)


def divergences(
    cluster: Cluster, one: Standing, at: CallStack, other: Standing, other_at: CallStack
) -> list[Divergence]:
    """The candidates, best first."""
    found = [*_Side(cluster, one, at, other, other_at).candidates()]
    if other.state in ("waiting", "running") or other_at is not other.site:
        found += _Side(cluster, other, other_at, one, at).candidates()
    return sorted((each for each in found if each.score > 0), key=lambda each: -each.score)


class _Side:
    """Why `other` is not where `one` is."""

    def __init__(self, cluster: Cluster, one: Standing, at: CallStack, other: Standing, other_at: CallStack) -> None:
        self._sources, self._flow = cluster.sources, Flow(cluster.sources)
        self._one, self._at, self._other, self._other_at = one, at, other, other_at
        self._shared_depth = shared_depth(at, other_at)

    def candidates(self) -> Iterator[Divergence]:
        decorators: list[ast.expr] = []  # those of the function that this frame has called
        for depth, frame in reversed(list(enumerate(self._at.frames))):
            if (statement := self._sources.statement(frame)) is None:
                continue
            makers = {getattr(above, "name", None) for above in syntax.ancestors(statement)}
            wrapping = next((each for each in decorators if syntax.word(each) in makers), None)
            for each in self._in_frame(depth, frame, statement):
                # A decorator's own test is right for the other functions that it wraps.
                via = Location(each.place.file, each.place.line, "the decorator's test")
                yield replace(each, place=syntax.where(wrapping), via=via, fix=_UNDECORATE) if wrapping else each
            decorators = getattr(syntax.scope_of(statement), "decorator_list", [])
            for decorator in decorators if depth >= self._shared_depth else ():
                if _runs_on_one_rank(decorator):
                    why = f"`@{syntax.text(decorator)}` runs this function on one rank only"
                    yield Divergence(_RANK, SOME_RANKS, syntax.where(decorator), why, _UNDECORATE)

    def _in_frame(self, depth: int, frame: Caller, statement: ast.AST) -> Iterator[Divergence]:
        theirs = next(iter(self._other_at.frames[depth : self._shared_depth + 1]), None)
        their_line = theirs.line if theirs and _same_function(theirs, frame) else None
        path = self._at.lines[: depth + 1]
        been_here = any(lines[: depth + 1] == path for lines in self._other.visited)
        repeats = self._repeats(depth)
        if depth >= self._shared_depth:
            for node in syntax.header(statement):
                if isinstance(node, ast.IfExp | ast.BoolOp):
                    test = node.test if isinstance(node, ast.IfExp) else node.values[0]
                    yield self._branch(node, test, frame, been_here, _SHARED)
        for node in syntax.enclosing(statement):
            shared = their_line is not None and arm(node, their_line) == arm(node, frame.line)
            penalty = _SHARED * shared
            if isinstance(node, syntax.Loop):
                # A loop that the other rank has yet to reach loses a tie against one that it has left.
                unreached = not been_here or (their_line or frame.line) < syntax.first_line(node)
                yield self._loop(node, frame, penalty + unreached)
            elif shared and not repeats:
                continue
            elif isinstance(node, ast.If | ast.Match) and "__name__" not in ast.unparse(_subject(node)):
                yield self._branch(node, _subject(node), frame, been_here, penalty)
            elif handler := _swallower(node, frame.line):
                yield _swallowed(handler, SOME_RANKS, penalty)
        for guard, jump in guards(statement) if depth >= self._shared_depth or repeats else ():
            if isinstance(guard, ast.If):
                yield self._branch(guard, guard.test, frame, been_here, 0, jump)
            else:
                yield _swallowed(guard, UNEVEN if been_here and syntax.loop_of(jump) else SOME_RANKS, 0)

    def _repeats(self, depth: int) -> bool:
        """Whether a loop brings the program to this frame's line more than once."""
        statements = (self._sources.statement(frame) for frame in self._at.frames[: depth + 1])
        return any(syntax.loop_of(statement) for statement in statements if statement)

    def _branch(
        self, node: ast.AST, test: ast.AST, frame: Caller, been_here: bool, penalty: int, jump: ast.AST | None = None
    ) -> Divergence:
        sort = dependence(self._flow, test)
        score = {"rank": _POSSIBLE if been_here else _RANK, "data": _DATA, "agreed": _UNLIKELY, "none": 0}[sort]
        with contextlib.suppress(ValueError):  # it depends on more than the rank and constants
            mine, theirs = (evaluate(self._flow, test, each.rank) for each in (self._one, self._other))
            score = 0 if mine == theirs else _SEEN
        differing = self._differing(test, frame, remembered=False)
        if differing and sort in ("none", "agreed") and not syntax.loop_of(node):
            sort, score = "data", _DATA
        measured = score == _SEEN
        why = f"`{syntax.text(test)}` {'is not' if measured else 'need not be'} the same on every rank"
        why += f" ({differing})" if differing and sort != "rank" else ""
        if jump is not None:
            verb = syntax.text(jump).split("(")[0].split()[0]
            why += f", and it decides on the `{verb}` on line {syntax.first_line(jump)}"
        kind = UNEVEN if been_here and jump is not None and syntax.loop_of(jump) else SOME_RANKS
        fix = _EVERY_RANK if sort == "rank" else _AGREE
        return Divergence(score - penalty, kind, syntax.where(node), why, fix, None, measured, node)

    def _loop(self, loop: syntax.Loop, frame: Caller, penalty: int) -> Divergence:
        if isinstance(loop, ast.While):
            return replace(self._branch(loop, loop.test, frame, True, penalty), kind=UNEVEN, fix=_AGREE)
        counts, settled = self._batches(frame.file, loop)
        with contextlib.suppress(ValueError, TypeError):  # it is no arithmetic on what the ranks were seen to hold
            mine = len(evaluate(self._flow, loop.iter, self._one.rank, frame.values))
            theirs = len(evaluate(self._flow, loop.iter, self._other.rank, self._their_values(frame, remembered=True)))
            counts = f"{mine} times on rank {self._one.rank}, {theirs} on rank {self._other.rank}"
            counts, settled = counts if mine != theirs else None, True
        differing = None if settled else self._differing(loop.iter, frame, remembered=True)
        use = rank_use(self._flow, loop.iter)
        if counts or differing or settled:
            score = _SEEN if counts or differing else 0
        else:
            score = _RANK_IN_LENGTH if use else _DATA_IN_LENGTH if dependence(self._flow, loop.iter) == "data" else 0
        why = f"the loop over `{syntax.text(loop.iter)}` "
        why += f"{'does' if counts else 'need'} not run equally often on every rank"
        why += f" ({counts or differing})" if counts or differing else ""
        place = syntax.where(use, "this differs by rank") if use else syntax.where(loop)
        return Divergence(score - penalty, UNEVEN, place, why, _EVEN, syntax.where(loop, "the loop"), bool(counts))

    def _batches(self, file: str, loop: ast.For | ast.AsyncFor) -> tuple[str | None, bool]:
        """Words on how the loop's DataLoader differed in length, if it did, and whether the loop has a DataLoader."""
        lines = {syntax.first_line(node) for node in self._flow.upstream(loop.iter, through=_wraps_loader)}
        mine, theirs = self._one, self._other
        for place in (Site(file, line) for line in sorted(lines, key=lambda line: line != loop.lineno)):
            reached, ended = mine.noted(LoaderReached).get(place), theirs.noted(LoaderEnded).get(place)
            if reached and ended and reached.batches > ended.batches:
                own_end = mine.noted(LoaderEnded).get(place)
                exact = "" if own_end and own_end.batches == reached.batches else "at least "
                counts = f"{exact}{reached.batches} batches on rank {mine.rank}, {ended.batches} on rank {theirs.rank}"
                return counts, True
            if reached and reached.batches:
                return None, True
        return None, False

    def _differing(self, expression: ast.AST, frame: Caller, *, remembered: bool) -> str | None:
        theirs = self._their_values(frame, remembered=remembered)
        for name in _value_names(self._flow, expression):
            if name in frame.values and theirs.get(name, frame.values[name]) != frame.values[name]:
                if _changes_in_loop(self._flow, expression, name) and frame.values[name].isdigit():
                    continue  # a counter, seen at different moments
                mine = frame.values[name]
                return f"{name} is {mine} on rank {self._one.rank} and {theirs[name]} on rank {self._other.rank}"
        return None

    def _their_values(self, frame: Caller, *, remembered: bool) -> dict[str, str]:
        """The other rank's variables in that function. With `remembered`, those of an earlier call will do."""
        sites = (self._other_at, self._other.site, *(self._other.visited.values() if remembered else ()))
        alike = (each for site in sites for each in site.frames if _same_function(each, frame) and each.values)
        return next((each.values for each in alike), {})


def _same_function(one: Caller, other: Caller) -> bool:
    return (one.file, one.function) == (other.file, other.function)


def _subject(node: ast.If | ast.Match) -> ast.expr:
    return node.test if isinstance(node, ast.If) else node.subject


def _runs_on_one_rank(decorator: ast.expr) -> bool:
    return (syntax.imported(decorator).rpartition(".")[2] or syntax.word(decorator)) in ON_ONE_RANK


def _swallowed(handler: ast.AST, kind: str, penalty: int) -> Divergence:
    why = f"a rank whose error this `{syntax.text(handler, 40).rstrip(':')}` swallows skips the call"
    return Divergence(_SWALLOWED - penalty, kind, syntax.where(handler), why, _RERAISE)


def _swallower(node: ast.AST, line: int) -> ast.AST | None:
    """The handler that lets a rank go on without the rest of a `try` block, or that makes a call of its own."""
    if isinstance(node, ast.With) and any(syntax.called(item.context_expr) == "suppress" for item in node.items):
        return node
    if not isinstance(node, ast.Try) or (block := arm(node, line)) is None:
        return None
    if block >= 2:
        return node.handlers[block - 2]
    return next((handler for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)), None)


def _wraps_loader(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or syntax.called(node) in ("enumerate", "iter", "zip", "tqdm", "islice")


def _value_names(flow: Flow, expression: ast.AST) -> Iterator[str]:
    for node in ast.walk(expression):
        if isinstance(node, ast.Name | ast.Attribute) and not is_rank(flow, node):
            yield from (ast.unparse(node), f"len({ast.unparse(node)})")


def _changes_in_loop(flow: Flow, expression: ast.AST, name: str) -> bool:
    uses = (node for node in ast.walk(expression) if isinstance(node, ast.Name) and node.id == name)
    found = (each for use in uses for each in flow.all_bindings(use))
    return any(each.loop or isinstance(each.statement, ast.AugAssign) for each in found)
