"""From a proved hang to its finding: who waits for whom, and the branch, loop or size on which they diverged."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from drygpu.diagnose import faults, rank_devices, skipped_layer
from drygpu.diagnose.cluster import Call, Cluster, Knot, line_of, named, others, sentence
from drygpu.diagnose.failure import located
from drygpu.diagnose.hangs import groups, handled_error, pairing, skipped_unit, store_key_never_set, table
from drygpu.diagnose.hangs.divergence import SOME_RANKS, Divergence, choose, divergences, fork
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import called, enclosing, header, text, where
from drygpu.findings import Finding, Location
from drygpu.idioms import AGREEING_COLLECTIVES
from drygpu.protocol.observations import Communicator, NewGroup, Ungraded

MISMATCH, DEADLOCK = "collective-mismatch", "send-recv-deadlock"
PAIR_UP = "Put the sends and receives in one batch_isend_irecv, or let one side send first while the other receives."
_SAME_CALLS = "Make the same collectives in the same order on every rank."
_ONLY_EAGER = (
    " A real host might run on here, since it does not wait for the GPU, but drygpu needs the result at once: "
    "this may hang, and the rest of the run was not checked."
)
_GONE = {"left": "has destroyed its process group", "exited": "has exited", "absent": "exited before it joined"}


@dataclass
class Reason:
    kind: str
    message: str
    cause: Location | None
    fix: str
    related: tuple[Location | None, ...] = ()


def explain(cluster: Cluster, knot: Knot, *, certain: bool) -> Finding:
    """The proof stands whatever becomes of the search for its cause."""
    reason = Reason(SOME_RANKS, _scene(cluster, knot), None, _SAME_CALLS)
    rules: tuple[Callable[[Cluster, Knot], Reason | None], ...] = (
        _store_key,
        _group_names,
        _batched_and_single,
        _communicators,
        _skipped_unit,
        _skipped,
        _sizes,
        _ring,
        _diverged,
    )
    for rule in rules:
        with faults.guard(f"explaining a hang with {rule.__name__}"):
            if found := rule(cluster, knot):
                reason = found
                break
    crash = line_of(knot.calls[0].site, f"rank {knot.calls[0].rank} waits here")
    hang = Finding(
        reason.kind,
        "error" if certain else "warning",
        reason.message + ("" if certain else _ONLY_EAGER),
        reason.cause,
        crash,
        others([reason.cause, crash], *reason.related),
        reason.fix,
        tuple(rank.rank for rank in cluster.ranks.values() if rank.state == "waiting"),
        table.render(cluster),
    )
    return handled_error.put_first(cluster, hang)


def _camps(knot: Knot) -> tuple[Call, Call]:
    """Two calls that disagree. The second is of the smaller camp."""
    first = knot.calls[0]
    unlike = [call for call in knot.calls if call.part.signature != first.part.signature] or knot.calls[1:] or [first]
    return (first, unlike[0]) if 2 * len(unlike) <= len(knot.calls) else (unlike[0], first)


def _scene(cluster: Cluster, knot: Knot) -> str:
    first = knot.calls[0]
    if knot.mismatched:
        one, other = sorted(_camps(knot), key=lambda call: call.rank)
        theirs = f"a different {other.title}" if other.title == one.title else other.title
        return f"Rank {one.rank} waits in {one.title} while rank {other.rank} waits in {theirs}."
    waiting = sentence(named((call.rank for call in knot.calls), "waits", "wait"))
    culprit = cluster.ranks[_absentee(cluster, knot)]
    doing = _GONE.get(culprit.state) or (f"waits in {culprit.call.title}" if culprit.call else "never makes that call")
    if culprit.call and culprit.call.title == first.title:
        doing = doing.replace("waits in", "waits in a different")
    if not knot.missing:
        return f"{waiting} in {first.title}, which cannot start on rank {culprit.rank} because that {doing}."
    return f"{waiting} in {first.title} for rank {culprit.rank}, which {doing}."


def _absentee(cluster: Cluster, knot: Knot) -> int:
    """The rank that holds the call up: it has not made it, or has made it behind another."""
    behind = [call.rank for call in knot.calls if (own := cluster.ranks[call.rank].call) and own.part is not call.part]
    ranks = knot.missing or behind or [knot.calls[-1].rank]
    return min(ranks, key=lambda rank: (cluster.ranks[rank].state not in _GONE, cluster.ranks[rank].state != "waiting"))


def _store_key(cluster: Cluster, knot: Knot) -> Reason | None:
    wait = knot.calls[0]
    if wait.part.channel.purpose != "key":
        return None
    cause, why, related = store_key_never_set.explain(cluster, wait)
    message = f"Rank {wait.rank} waits in {wait.title} for {wait.payload}, and no rank can go on to set it. {why}"
    return Reason(store_key_never_set.KIND, message.strip(), cause, store_key_never_set.FIX, tuple(related))


def _group_names(cluster: Cluster, knot: Knot) -> Reason | None:
    slip = groups.first_slip(cluster)
    calls = (*knot.calls, *(cluster.ranks[rank].call for rank in knot.missing))
    names = [call.part.channel.group for call in calls if call and call.part.channel.purpose == "connect"]
    if slip is None or not any(name.isdecimal() and int(name) >= slip.counter for name in names):
        return None
    involved = [cluster.ranks[rank].noted(NewGroup) for rank in knot.calls[0].part.channel.members]
    if all(made.keys() == involved[0].keys() for made in involved) and not _differ(involved):
        return None  # only outsiders have slipped
    return Reason(SOME_RANKS, f"{slip.message} {_scene(cluster, knot)}", slip.cause, groups.FIX, (slip.call,))


def _differ(histories: list[Mapping[int, NewGroup]]) -> bool:
    return len({tuple(call.members for call in made.values()) for made in histories}) > 1


def _batched_and_single(cluster: Cluster, knot: Knot) -> Reason | None:
    """Both ends of a transfer are posted, but on different communicators."""
    lone = [call for call in cluster.lone if call.peer is not None and not call.part.channel.gloo]
    for single in (call for call in lone if call.part.channel.is_of_pair):
        for batched in (call for call in lone if not call.part.channel.is_of_pair):
            if (
                (single.rank, single.peer) == (batched.peer, batched.rank)
                and single.part.channel.group == batched.part.channel.group
                and single.part.call != batched.part.call
                and knot.calls[0].rank in (single.rank, batched.rank)
            ):
                message = (
                    f"Rank {single.rank} makes a single {single.name}, and rank {batched.rank} puts the other end in a "
                    "batch. NCCL runs the two on different communicators, so they never meet."
                )
                fix = "Use batch_isend_irecv on both ranks, or on neither."
                return Reason(DEADLOCK, message, line_of(single.site), fix, (line_of(batched.site, "the batch"),))
    return None


def _communicators(cluster: Cluster, knot: Knot) -> Reason | None:
    """A rank that uses a second GPU needs a second communicator, which the others see no reason to make."""
    for rank in knot.calls[0].part.channel.members:
        standing = cluster.ranks[rank]
        call = standing.call
        if call is None or call.part.channel.purpose != "connect" or call.part.channel.gloo:
            continue
        made = [each.choice for each in standing.noted(Communicator).values() if each.group == call.part.channel.group]
        if made and (facts := made[-1]).earlier and call.peer is None:
            message = (
                f"Rank {rank} has used cuda:{facts.earlier[0]} in this group, but its {call.name} is on "
                f"cuda:{facts.gpu}. It waits to build a second communicator, which the other ranks never join."
            )
            wrong = rank_devices.wrong_gpu(
                cluster.sources, call.name, call.part.origin, facts, standing.switched("current device")
            )
            related = (*wrong.related, line_of(call.site, f"rank {rank} waits here"))
            return Reason(wrong.kind, f"{message} {wrong.why}".strip(), wrong.cause, wrong.fix, related)
    return None


def _skipped_unit(cluster: Cluster, knot: Knot) -> Reason | None:
    """FSDP gathers a unit's weights when the unit runs, so a rank that skips one is a collective short."""
    if not (found := skipped_unit.first([cluster.ranks[member] for member in knot.calls[0].part.channel.members])):
        return None
    rank, unit = found
    skip = skipped_layer.explain(Flow(cluster.sources), unit.path, used_elsewhere=True)
    message = f"Rank {rank} skipped `{unit.name}`, whose weights FSDP gathers from every rank when it runs."
    message = " ".join(filter(None, (message, skip.why, _scene(cluster, knot))))
    fix = "Run the layer on every rank, on an empty batch if need be, or let all ranks skip the same layers."
    diverged = None if skip.cause else _diverged(cluster, knot)  # the unit may be called from outside its model
    return Reason(SOME_RANKS, message, diverged.cause if diverged else skip.cause, fix, tuple(skip.related))


def _skipped(cluster: Cluster, knot: Knot) -> Reason | None:
    """A rank that skipped a layer reduces fewer gradients than the others, or under DDP none."""
    if not any(call.site.via.endswith("backward") for call in knot.calls):
        return None
    ranks = [cluster.ranks[member] for member in knot.calls[0].part.channel.members]
    for rank in ranks:
        for key, wrapper, parameters in rank.noted(Ungraded).values():
            notes = [other.noted(Ungraded).get(key) for other in ranks]
            names = [name for name in parameters if not all(note and name in note.parameters for note in notes)]
            if not names:
                continue
            skip = skipped_layer.explain(Flow(cluster.sources), parameters[names[0]], used_elsewhere=True)
            message = f"`{names[0].rpartition('.')[0] or names[0]}` got no gradient on rank {rank.rank}, so {wrapper} "
            message += "there reduces fewer gradients than on another rank."
            fix = "Run the layer on every rank, on an empty batch if need be, or add zero times its output to the loss."
            fix += " Or pass find_unused_parameters=True to DDP." if wrapper == "DDP" else ""
            message = " ".join(filter(None, (message, skip.why, _scene(cluster, knot))))
            return Reason(
                MISMATCH if wrapper == "FSDP" else "unused-parameter", message, skip.cause, fix, tuple(skip.related)
            )
    return None


def _sizes(cluster: Cluster, knot: Knot) -> Reason | None:
    """The ranks mean the same call, and differ in what they pass."""
    usual, odd = _camps(knot)
    mine, theirs = usual.part.signature, odd.part.signature
    if not knot.mismatched or mine.operation != theirs.operation or "barrier" in (usual.part.call, odd.part.call):
        return None
    same_line = usual.site.lines == odd.site.lines
    if (
        not same_line
        and usual.peer is None
        and not (pairing.is_deliberate(cluster, usual, odd) and _alike(cluster, usual, odd))
    ):
        return None
    if any(_slips(cluster)):
        return None
    if found := pairing.keyed_loop(cluster, usual, odd):
        loop, name = found
        message = f"The ranks go through `{text(loop.iter)}` differently: {usual.name} meets "
        message += f"{usual.labels.get(name)!r} of rank {usual.rank} with {odd.labels.get(name)!r} of rank {odd.rank}."
        return Reason(
            pairing.KIND, message, pairing.unordered(cluster, loop), pairing.SORT, (where(loop.iter, "the loop"),)
        )
    return _mismatch(cluster, usual, odd)


def _alike(cluster: Cluster, one: Call, other: Call) -> bool:
    """Two arms of a branch hold one collective if they call the same function, and not the same two in turn."""
    if (one.name, one.site.via) != (other.name, other.site.via):
        return False
    depth = fork(one.site, other.site)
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
        what, fix = (
            f"root {mine.root} on rank {usual.rank} and {theirs.root}",
            "Pass the same root, a global rank, on every rank.",
        )
    elif mine.reduction != theirs.reduction:
        what, fix = (
            f"{mine.reduction} on rank {usual.rank} and {theirs.reduction}",
            "Pass the same ReduceOp on every rank.",
        )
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
        return Reason(MISMATCH, message, None, "Give both tensors the shape that was exchanged.", (here, *related))
    return Reason(MISMATCH, message, here, fix, related)


def _is_sized_by_an_exchange(cluster: Cluster, call: Call) -> bool:
    """Whether the size of a rank's tensor comes from a variable that an earlier collective has filled."""
    for use in Flow(cluster.sources).upstream(cluster.sources.at(call.part.origin), control=True):
        for earlier in syntax.within(syntax.scope_of(use)) if isinstance(use, ast.Name) else ():
            filled = getattr(earlier, "args", [])[:1] if called(earlier) in AGREEING_COLLECTIVES else []
            if text(use) in map(text, filled) and syntax.end(earlier) < syntax.start(use):
                return True
    return False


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


def _ring(cluster: Cluster, knot: Knot) -> Reason | None:
    """Every rank of a cycle is in a send or a receive for the next."""
    path: list[Call] = []
    call: Call | None = knot.calls[0]
    while call is not None and call.peer is not None and all(call.rank != seen.rank for seen in path):
        path.append(call)
        call = cluster.ranks[call.peer].call if cluster.ranks[call.peer].state == "waiting" else None
    if call is None or call.peer is None:
        return None
    cycle = path[[seen.rank for seen in path].index(call.rank) :]
    steps = [
        f"rank {each.rank} to {'send to' if each.part.call == 'send' else 'receive from'} {each.peer}" for each in cycle
    ]
    message = f"The ranks wait for each other: {', '.join(steps[:4])}{', and so on' if len(steps) > 4 else ''}."
    if any(each.name in ("isend", "irecv") for each in cycle):
        message += " NCCL runs isend and irecv in order too, unless they are batched."
    related = tuple(line_of(each.site, f"rank {each.rank} waits here") for each in cycle)
    return Reason(DEADLOCK, message, line_of(cycle[0].site), PAIR_UP, related)


def _slips(cluster: Cluster) -> Iterator[tuple[Divergence, Call, Call]]:
    """Earlier calls that paired up from different lines: the ranks may have diverged long before they hung."""
    for one, other in pairing.strays(cluster):
        found = divergences(cluster, cluster.ranks[one.rank], one.site, cluster.ranks[other.rank], other.site)
        if found and not pairing.is_filler(cluster, one) and not pairing.is_filler(cluster, other):
            yield found[0], one, other


def _diverged(cluster: Cluster, knot: Knot) -> Reason | None:
    call = knot.calls[0]
    one, other = cluster.ranks[call.rank], cluster.ranks[_absentee(cluster, knot)]
    if knot.mismatched:
        call, theirs = _camps(knot)
        one, other = cluster.ranks[call.rank], cluster.ranks[theirs.rank]
    at = one.position if one.call and one.call.part is call.part else call.site
    found = divergences(cluster, one, at, other, other.position)
    message = _scene(cluster, knot)
    related = [line_of(other.position, f"rank {other.rank} {'is' if other.call else 'left'} here")]
    slip = next(_slips(cluster), None)
    if slip and (not found or slip[0].score >= found[0].score or slip[0].is_strong):
        found = [slip[0], *found]
        related += [line_of(each.site, f"earlier, rank {each.rank} paired up from here") for each in slip[1:]]
    if not found:
        return _unexplained(cluster, call, other.rank, message)
    best, rivals = choose(found)
    if best is None:
        message += " Several places can send the ranks different ways, and the run does not show which one did."
        return Reason(found[0].kind, message, None, _SAME_CALLS, (*rivals, *related))
    kind = pairing.KIND if _makes_it_later(cluster, call, other.rank) else best.kind
    fix = _SAME_CALLS if kind == pairing.KIND else best.fix
    if call.site.via.startswith("DistributedDataParallel.") and kind == SOME_RANKS and call.part.call == "broadcast":
        fix = "DDP's forward is a collective too: call it on every rank, or use `model.module` on one rank alone."
    return Reason(kind, f"{message} {best.sentence}", best.place, fix, (best.via, *related, *rivals))


def _makes_it_later(cluster: Cluster, call: Call, rank: int) -> bool:
    """Whether the other rank's arm of the branch holds the same call, further down."""
    theirs = cluster.ranks[rank].call
    if theirs is None or (depth := fork(call.site, theirs.site)) >= min(len(call.site.frames), len(theirs.site.frames)):
        return False
    mine, statement = (cluster.sources.statement(each.site.frames[depth]) for each in (call, theirs))
    block = next(enclosing(statement), None) if statement else None
    if mine is None or not isinstance(block, ast.If) or not any(called(node) for node in header(mine)):
        return False
    arm = block.body if statement in block.body else block.orelse
    return any(ast.dump(later) == ast.dump(mine) for later in arm if later is not statement)


def _unexplained(cluster: Cluster, call: Call, rank: int, message: str) -> Reason | None:
    """No construct stands out. It is still a fact if the other rank has never come this way."""
    theirs = cluster.ranks[rank]
    if call.site.lines == theirs.position.lines and theirs.call and theirs.call.part.channel != call.part.channel:
        message += " They make the same call on different groups."
        return Reason(MISMATCH, message, line_of(call.site), "Pass the same group on each of its members.")
    if call.site.lines in theirs.visited:
        return None
    depth = min(fork(call.site, theirs.position), len(call.site.frames) - 1) if theirs.position.frames else None
    frames = call.site.frames if depth is None else call.site.frames[: depth + 1]
    cause = line_of(call.site._replace(frames=frames), f"rank {rank} never comes here")
    return Reason(SOME_RANKS, message, cause, "Make this call on every rank of the group.")
