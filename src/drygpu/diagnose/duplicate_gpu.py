"""A collective is on the wrong GPU. The kind is missing-set-device if a call of set_device would mend it."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from drygpu.diagnose.cluster import Cluster, Knot
from drygpu.diagnose.hangs.rank_dependence import is_rank
from drygpu.diagnose.reporting import Reason, line_of, located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.observations import Communicator, GpuChoice
from drygpu.protocol.site import Site

SET_DEVICE = "Call torch.cuda.set_device(local_rank) first thing, before init_process_group."
OWN_GPU = "Give each rank its own GPU: torch.device('cuda', int(os.environ['LOCAL_RANK']))."


def wrong_gpu(
    sources: syntax.Sources, call: str, origin: Site | None, facts: GpuChoice, set_at: Sequence[Site]
) -> Reason:
    """Why a collective is on GPU `facts.gpu`. Its tensor was made at `origin`, and set_device ran at `set_at`."""
    flow, index = Flow(sources), facts.gpu
    init = located(facts.init, "the process group starts here, with no GPU chosen")
    made = located(origin, "the tensor is made here")
    on_line = syntax.calls_among(sources.on_line(set_at[-1] if set_at else None))
    settings = [each for each in on_line if syntax.called(each) == "set_device"]
    node = sources.at(origin)
    roots = [] if node is None else syntax.header(node)[:1] if isinstance(node, ast.stmt) else [node]
    choice = None if "object" in call else next(filter(chooses_gpu, flow.upstream(*roots)), None)
    if choice is not None and fixed_index(choice) == index:
        why = f"`{syntax.text(choice)}` is the same GPU on every rank."
        return Reason("duplicate-gpu", why, syntax.where(choice), OWN_GPU, (made,))
    for setting in settings:
        given = list(flow.upstream(*setting.args))
        if facts.current == index and not any(is_rank(flow, each) for each in given):
            constant = next((each for each in given if index in (syntax.literal(each), fixed_index(each))), None)
            if constant is not None:
                why = f"`{syntax.text(setting)}` picks the same GPU on every rank."
                return Reason("duplicate-gpu", why, syntax.where(constant), OWN_GPU, (syntax.where(setting), made))
    bare = choice if choice and fixed_index(choice) is None else None  # it names no index, as `.cuda()` does
    if call == "barrier":
        why = "A barrier picks its GPU from the global rank, until the group has used one."
        return Reason("duplicate-gpu", why, None, "Pass device_id= to init_process_group, or device_ids= to barrier.")
    if index == 0 and facts.current == 0 and (bare or "object" in call):
        why = f"`{syntax.text(bare)}` means" if bare else f"{call} stages objects on"
        why += " the current GPU, which is cuda:0 until set_device is called."
        cause = syntax.where(bare) if bare and _defines_device(bare) else init or made
        return Reason("missing-set-device", why, cause, SET_DEVICE, (init, made))
    if bare and index != facts.current:
        why = f"`{syntax.text(bare)}` ran before set_device, when the current GPU was still cuda:0."
        fix = "Call torch.cuda.set_device earlier, before this line, or name the GPU here."
        late = tuple(syntax.where(each, "too late") for each in settings[:1])
        return Reason("missing-set-device", why, syntax.where(bare), fix, late)
    return Reason("duplicate-gpu", "", made, OWN_GPU)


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
            return Reason(wrong.kind, f"{message} {wrong.message}".strip(), wrong.cause, wrong.fix, related)
    return None


def chooses_gpu(node: ast.AST) -> bool:
    """Whether an expression names a GPU without regard to the rank."""
    name, given = syntax.called(node), syntax.argument(node, 0, "device")
    first = syntax.literal(given)
    if name == "cuda" or (name == "to" and type(first) is int):
        return given is None or first is not None
    if name == "device" and first == "cuda" and (index := syntax.argument(node, 1)):
        return syntax.literal(index) is not None
    above = syntax.parent(node) or node
    has_index = syntax.keyword(above, "index") or (syntax.called(above) == "device" and syntax.argument(above, 1))
    if has_index or isinstance(above, ast.JoinedStr | ast.BinOp):
        return False  # "cuda" is only a part of the name
    return bool(re.fullmatch(r"cuda(:\d+)?", str(syntax.literal(node))))


def fixed_index(node: ast.AST) -> int | None:
    last = syntax.literal(node.args[-1]) if isinstance(node, ast.Call) and node.args else syntax.literal(node)
    if isinstance(last, str):
        return int(last[5:]) if re.fullmatch(r"cuda:\d+", last) else None
    return last if isinstance(node, ast.Call) and type(last) is int else None


def _defines_device(node: ast.AST) -> bool:
    """Whether a node is in a statement like `device = torch.device("cuda")`, which moves nothing itself."""
    statement = syntax.statement_of(node)
    calls = map(syntax.called, syntax.calls_among(syntax.header(statement)))
    return isinstance(statement, ast.Assign) and set(calls) <= {"device", "is_available"}
