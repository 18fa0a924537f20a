"""A collective is on the wrong GPU. The kind is missing-set-device if a call of set_device would mend it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from drygpu.diagnose.cluster import Cluster, Knot
from drygpu.diagnose.hangs.rank_dependence import is_rank
from drygpu.diagnose.reporting import Reason, line_of, located
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import (
    Sources,
    called,
    header,
    keyword,
    literal,
    parent,
    statement_of,
    text,
    where,
)
from drygpu.findings import Location
from drygpu.protocol import observations as seen
from drygpu.protocol.observations import Communicator
from drygpu.protocol.site import Site

SET_DEVICE = "Call torch.cuda.set_device(local_rank) first thing, before init_process_group."
OWN_GPU = "Give each rank its own GPU: torch.device('cuda', int(os.environ['LOCAL_RANK']))."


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
    choice = None if "object" in call else next(filter(chooses_gpu, flow.upstream(*roots)), None)
    if choice is not None and fixed_index(choice) == index:
        why = f"`{text(choice)}` is the same GPU on every rank."
        return WrongGpu("duplicate-gpu", why, where(choice), OWN_GPU, (made,))
    for setting in settings:
        given = list(flow.upstream(*setting.args))
        if facts.current == index and not any(is_rank(flow, each) for each in given):
            constant = next((each for each in given if index in (literal(each), fixed_index(each))), None)
            if constant is not None:
                why = f"`{text(setting)}` picks the same GPU on every rank."
                return WrongGpu("duplicate-gpu", why, where(constant), OWN_GPU, (where(setting), made))
    bare = choice is not None and fixed_index(choice) is None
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
    return WrongGpu("duplicate-gpu", "", made, OWN_GPU)


def chooses_gpu(node: ast.AST) -> bool:
    """An expression that names a GPU without regard to the rank."""
    if called(node) == "cuda" or (called(node) == "to" and type(literal(first_argument(node))) is int):
        return first_argument(node) is None or literal(first_argument(node)) is not None
    if called(node) == "device" and literal(first_argument(node)) == "cuda" and len(node.args) > 1:  # type: ignore[attr-defined]
        return literal(node.args[1]) is not None  # type: ignore[attr-defined]
    above = parent(node)
    numbered = isinstance(above, ast.JoinedStr | ast.BinOp) or (
        len(getattr(above, "args", ())) > 1 and called(above or node) == "device"
    )
    numbered = numbered or keyword(above or node, "index") is not None
    return not numbered and isinstance(literal(node), str) and bool(re.fullmatch(r"cuda(:\d+)?", literal(node)))


def fixed_index(node: ast.AST) -> int | None:
    last = literal(node.args[-1]) if isinstance(node, ast.Call) and node.args else literal(node)
    if isinstance(last, str):
        return int(last[5:]) if re.fullmatch(r"cuda:\d+", last) else None
    return last if isinstance(node, ast.Call) and type(last) is int else None


def first_argument(call: ast.AST) -> ast.expr | None:
    return next(iter(getattr(call, "args", ())), None) or keyword(call, "device")


def _defines_device(node: ast.AST) -> bool:
    """`device = torch.device("cuda")`, as opposed to one of many `.cuda()` calls."""
    statement = statement_of(node)
    moves = any(
        isinstance(each, ast.Call) and called(each) not in ("device", "is_available") for each in header(statement)
    )
    return isinstance(statement, ast.Assign) and not moves


def second_communicator(cluster: Cluster, knot: Knot) -> Reason | None:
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
            wrong = wrong_gpu(cluster.sources, call.name, call.part.origin, facts, standing.switched("current device"))
            related = (*wrong.related, line_of(call.site, f"rank {rank} waits here"))
            return Reason(wrong.kind, f"{message} {wrong.why}".strip(), wrong.cause, wrong.fix, related)
    return None
