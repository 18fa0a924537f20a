"""torch.distributed: ranks, collectives, and the processes that run them."""

from __future__ import annotations

import ast

from drygpu import idioms
from drygpu.lint.flow.definitions import External
from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.names import look_up
from drygpu.lint.flow.objects import Pool
from drygpu.lint.flow.placed import Tensor, tensors_in
from drygpu.lint.flow.values import NONE, SEVERAL, UNKNOWN, Assumed, Rank, Row, Sequence, Value, constant, is_none
from drygpu.lint.source import SourceNode

_GROUP_POSITIONS: dict[str, int | None] = {**idioms.TENSOR_COLLECTIVES, **idioms.OBJECT_COLLECTIVES, "new_group": None}
_GROUP_POSITIONS |= dict.fromkeys(idioms.BARRIERS, 0)


def environment_variable(name: Value | None, site: SourceNode) -> Value:
    key = constant(name)
    if key in idioms.RANK_VARIABLES:
        return Rank(idioms.RANK_VARIABLES[key], site)
    return SEVERAL if key in idioms.WORLD_SIZE_VARIABLES else UNKNOWN


def function(it: Interpreter, name: str, call: Call) -> Value:
    if name in ("is_available", "is_initialized", "is_nccl_available"):
        return Assumed(True) if name != "is_initialized" or it.world.process_group else UNKNOWN
    if name == "get_world_size":
        return SEVERAL if not call.values else UNKNOWN
    if name == "get_rank":
        return Rank(None if call.values else "global", call.site)
    if name == "get_node_local_rank":
        return Rank("local", call.site)
    if name == "init_process_group":
        is_local = getattr(call.kwargs.get("rank"), "scope", None) == "local"
        it.remember(process_group=call.site, backend=call.get(0, "backend") or UNKNOWN, rank_is_local=is_local)
        # If the walk's first function starts the group, it is taken to be the program's entry, with no GPU chosen yet.
        if not it.world.current_device and len(it.frames) == 2 and not call.site.source.mentions("set_device"):
            it.remember(current_device=FIRST)
        return NONE
    if name not in _GROUP_POSITIONS:
        return UNKNOWN
    group = call.get(_GROUP_POSITIONS[name], "group")
    everyone = is_none(group) or (isinstance(group, External) and group.name.endswith("WORLD"))
    everyone = everyone and name not in idioms.POINT_TO_POINT and "use_local_synchronization" not in call.kwargs
    collective = Collective(name, call.site, everyone, call)
    it.collectives.append(collective)
    it.tell("collective", collective)
    _forget_variation(it, call)
    return UNKNOWN


def on_default_group(collective: Collective) -> bool:
    return collective.call is not None and is_none(collective.call.get(_GROUP_POSITIONS[collective.name], "group"))


def spawn(it: Interpreter, call: Call) -> Value:
    """`torch.multiprocessing.spawn`. The index that it passes counts within one machine."""
    return _run_child(it, call.get(0, "fn"), [Rank("local")], call.get(1, "args"), call, forked=False)


def process(it: Interpreter, call: Call) -> Value:
    """`multiprocessing.Process` and `multiprocessing.Pool`."""
    forks = it.has_happened(it.world.uses_gpu) and not call.site.source.mentions("set_start_method")
    if call.name.endswith("Pool"):
        return Pool(call.site, forks)
    return _run_child(it, call.get(None, "target"), [], call.get(None, "args"), call, forked=forks)


def pooled(it: Interpreter, pool: Pool, call: Call) -> Value:
    return _run_child(it, call.get(0, "func"), [], UNKNOWN, Call("", pool.site, []), forked=pool.forked)


def _run_child(
    it: Interpreter, target: Value | None, first: list[Value], given: Value | None, call: Call, forked: bool
) -> Value:
    exact = given is None or (isinstance(given, Sequence) and given.row.exact)
    arguments = list(given.row.items) if isinstance(given, Sequence) and exact else []
    worker = Call("", call.site, [*first, *arguments], open=not exact or "kwargs" in call.kwargs)

    def child() -> Value:
        it.remember(current_device=FIRST if it.deep else None)
        if forked:
            it.remember(forked_after_cuda=call.site)
        return it.call(target or UNKNOWN, worker)

    it.attempt(child)
    return UNKNOWN


def _forget_variation(it: Interpreter, call: Call) -> None:
    """After a collective, what it was given no longer differs between ranks."""
    node = call.node_of(0, "tensor")
    while isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)):  # `loss.detach()` shares the memory of `loss`
        node = node.func if isinstance(node, ast.Call) else node.value
    for tensor in tensors_in(*call.values, look_up(it, node.id) if isinstance(node, ast.Name) else UNKNOWN):
        tensor.varies = None
    for value in call.values:
        if isinstance(value, Sequence):
            items = tuple(item if isinstance(item, Tensor) else UNKNOWN for item in value.row.items)
            it.store(value.state, "row", Row(items, value.row.exact))
