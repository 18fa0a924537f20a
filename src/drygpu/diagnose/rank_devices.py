"""Ranks on the wrong GPU: in a collective, or merely taking another rank's memory."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drygpu.diagnose.cluster import Cluster, Standing, line_of, named, others, sentence
from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.hangs.rank_dependence import is_global_rank, is_rank
from drygpu.diagnose.misplaced import spellings
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import Sources, called, header, keyword, literal, parent, statement_of, text, where
from drygpu.findings import Finding, Location
from drygpu.protocol import observations as seen
from drygpu.protocol.site import Site

SET_DEVICE = "Call torch.cuda.set_device(local_rank) first thing, before init_process_group."
_OWN_GPU = "Give each rank its own GPU: torch.device('cuda', int(os.environ['LOCAL_RANK']))."


@dataclass
class WrongGpu:
    kind: str
    why: str
    cause: Location | None
    fix: str
    related: tuple[Location | None, ...] = ()


def wrong_gpu(
    sources: Sources, call: str, origin: Site | None, facts: seen.GpuChoice, set_at: Sequence[Site]
) -> WrongGpu:
    """Why a collective is on GPU `facts.gpu`. Its tensor was made at `origin`, and set_device ran at `set_at`."""
    flow, index = Flow(sources), facts.gpu
    init = located(facts.init, "the process group starts here, with no GPU chosen")
    made = located(origin, "the tensor is made here")
    settings = [
        node for node in header(sources.statement(set_at[-1]) if set_at else None) if isinstance(node, ast.Call)
    ]
    settings = [call for call in settings if called(call) == "set_device"]
    node = sources.at(origin)
    roots = [] if node is None else header(node)[:1] if isinstance(node, ast.stmt) else [node]
    choice = None if "object" in call else next(filter(_chooses_gpu, flow.upstream(*roots)), None)
    if choice is not None and _fixed_index(choice) == index:
        why = f"`{text(choice)}` is the same GPU on every rank."
        return WrongGpu("duplicate-gpu", why, where(choice), _OWN_GPU, (made,))
    for setting in settings:
        given = list(flow.upstream(*setting.args))
        if facts.current == index and not any(is_rank(flow, each) for each in given):
            constant = next((each for each in given if index in (literal(each), _fixed_index(each))), None)
            if constant is not None:
                why = f"`{text(setting)}` picks the same GPU on every rank."
                return WrongGpu("duplicate-gpu", why, where(constant), _OWN_GPU, (where(setting), made))
    bare = choice is not None and _fixed_index(choice) is None
    if call == "barrier":
        why = "A barrier picks its GPU from the global rank, until the group has used one."
        return WrongGpu("duplicate-gpu", why, None, "Pass device_id= to init_process_group, or device_ids= to barrier.")
    if index == 0 and facts.current == 0 and (bare or "object" in call):
        why = f"{call} stages objects on" if "object" in call else f"`{text(choice) if choice else ''}` means"
        why += " the current GPU, which is cuda:0 until set_device is called."
        named_once = bare and choice is not None and _defines_device(choice)
        cause = where(choice) if choice is not None and named_once else init or made
        return WrongGpu("missing-set-device", why, cause, SET_DEVICE, (init, made))
    if bare and choice is not None and index != facts.current:
        why = f"`{text(choice)}` ran before set_device, when the current GPU was still cuda:0."
        return WrongGpu(
            "missing-set-device",
            why,
            where(choice),
            "Call torch.cuda.set_device earlier, before this line, or name the GPU here.",
            tuple(where(each, "too late") for each in settings[:1]),
        )
    return WrongGpu("duplicate-gpu", "", made, _OWN_GPU)


def global_rank_as_device(failure: Failure) -> Finding | None:
    snapshot = failure.snapshot
    if not re.search("invalid device ordinal|Invalid device id", failure.message) or not failure.user_frames:
        return None
    if not failure.node and snapshot.visible is None:
        return None  # on one machine the global rank is the local one, and there are simply too many ranks
    flow, node = Flow(failure.sources), failure.sources.at(failure.user_frames[0].site)
    roots = header(node) if isinstance(node, ast.stmt) else [node] if node else []

    def keeps_index(each: ast.AST) -> bool:
        return not isinstance(each, ast.BinOp) or not isinstance(each.op, ast.Mod | ast.Sub)

    use = next((each for each in flow.upstream(*roots, through=keeps_index) if is_global_rank(each)), None)
    if use is None:
        return None
    message = (
        f"`{text(use)}` counts the ranks of every node, but each node numbers its GPUs from 0, and this process sees "
        f"{snapshot.gpus}. As a device index it works on the first node alone."
    )
    fix = "Use the local rank as the device index: int(os.environ['LOCAL_RANK'])."
    fix += " Where each process is shown one GPU, use 0." if snapshot.gpus == 1 else ""
    return failure.finding("global-rank-as-device", message, where(use), fix)


def warnings(cluster: Cluster) -> Iterator[Finding]:
    trespasses: dict[tuple[Location | None, str, int], list[int]] = {}
    for rank in cluster.ranks.values():
        for gpu, site, how in rank.noted(seen.TouchedGpu).values():
            if site.frames and _belongs_to_another(cluster, rank, gpu):
                trespasses.setdefault((line_of(site), how, gpu), []).append(rank.rank)
    for (cause, way, gpu), ranks in trespasses.items():
        who = sentence(named(ranks, "takes", "take"))
        message = (
            f"{who} memory on GPU {gpu}, which another rank is using. Each process there also costs a CUDA context."
        )
        kind, (fix, related) = "crowded-gpu", _uncrowding(cluster, cluster.ranks[ranks[0]], cause, gpu)
        if way == "load":
            kind, fix = "load-without-map-location", 'Pass map_location="cpu", or this rank\'s device, to torch.load.'
            message = f"torch.load puts tensors back on the GPU that they were saved from. {message}"
        elif way == "object":
            fix = "Move the tensors to the CPU before sending them as objects, or send them with a tensor collective."
            message = f"A pickled tensor arrives on the GPU that its sender had it on. {message}"
        yield Finding(kind, "warning", message, cause, None, others([cause], related), fix, tuple(ranks))


def _uncrowding(cluster: Cluster, rank: Standing, cause: Location | None, gpu: int) -> tuple[str, Location | None]:
    """The fix, and the setting or call that it is about. set_device helps only a line that names no GPU."""
    flow = Flow(cluster.sources)
    nodes = header(cluster.sources.statement(cause))
    arguments = [argument for node in nodes if (argument := spellings.device_argument(node, flow))]
    while arguments and called(arguments[0]) == "device" and (inner := _first(arguments[0])):
        arguments[0] = inner
    chosen = next(filter(_chooses_gpu, flow.upstream(*arguments)), None)
    set_at = located(next(iter(rank.switched("current device")), None), "set_device is called here")
    if arguments and (chosen is None or _fixed_index(chosen) is not None):
        related = where(chosen, "the GPU is chosen here") if chosen else None
        return f"`{text(arguments[0])}` is GPU {gpu} on this rank too. {_OWN_GPU}", related
    if set_at:
        return "Put it on this rank's own GPU: this line must come after the call of set_device.", set_at
    return f"Put it on this rank's own GPU. {SET_DEVICE}", None


def _belongs_to_another(cluster: Cluster, rank: Standing, gpu: int) -> bool:
    neighbours = [other for other in cluster.ranks.values() if other.node == rank.node and other is not rank]
    if rank.noted(seen.OwnGpu):
        return gpu not in rank.noted(seen.OwnGpu) and any(gpu in other.noted(seen.OwnGpu) for other in neighbours)
    # On gloo no GPU is a rank's own. Sharing is a fault only if all share GPU 0 while there are enough to go round.
    installed = sum(joined.gpus for joined in rank.noted(seen.Joined).values())
    everyone = all(list(other.noted(seen.TouchedGpu)) == [0] for other in (rank, *neighbours))
    return everyone and len(neighbours) < installed and any(other.rank < rank.rank for other in neighbours)


def _chooses_gpu(node: ast.AST) -> bool:
    """An expression that names a GPU without regard to the rank."""
    if called(node) == "cuda" or (called(node) == "to" and type(literal(_first(node))) is int):
        return _first(node) is None or literal(_first(node)) is not None
    if called(node) == "device" and literal(_first(node)) == "cuda" and len(node.args) > 1:  # type: ignore[attr-defined]
        return literal(node.args[1]) is not None  # type: ignore[attr-defined]
    above = parent(node)
    numbered = isinstance(above, ast.JoinedStr | ast.BinOp) or (
        len(getattr(above, "args", ())) > 1 and called(above or node) == "device"
    )
    numbered = numbered or keyword(above or node, "index") is not None
    return not numbered and isinstance(literal(node), str) and bool(re.fullmatch(r"cuda(:\d+)?", literal(node)))


def _fixed_index(node: ast.AST) -> int | None:
    last = literal(node.args[-1]) if isinstance(node, ast.Call) and node.args else literal(node)
    if isinstance(last, str):
        return int(last[5:]) if re.fullmatch(r"cuda:\d+", last) else None
    return last if isinstance(node, ast.Call) and type(last) is int else None


def _first(call: ast.AST) -> ast.expr | None:
    return next(iter(getattr(call, "args", ())), None) or keyword(call, "device")


def _defines_device(node: ast.AST) -> bool:
    """`device = torch.device("cuda")`, as opposed to one of many `.cuda()` calls."""
    statement = statement_of(node)
    moves = any(
        isinstance(each, ast.Call) and called(each) not in ("device", "is_available") for each in header(statement)
    )
    return isinstance(statement, ast.Assign) and not moves
