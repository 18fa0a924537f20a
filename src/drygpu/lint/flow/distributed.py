"""torch.distributed: ranks, collectives, and the processes that run them."""

from __future__ import annotations

import ast

from drygpu.idioms import RANK_VARIABLES
from drygpu.lint.flow.devices import FIRST
from drygpu.lint.flow.events import Call, Collective
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.names import look_up
from drygpu.lint.flow.values import (
    NONE,
    SEVERAL,
    UNKNOWN,
    Assumed,
    External,
    Object,
    Rank,
    Row,
    Sequence,
    Tensor,
    Value,
    constant,
    is_none,
    tensors_in,
    unknown,
)

PREFIX = "torch.distributed."
# Where each takes its group, when that is passed by position.
ON_TENSORS = {
    "all_reduce": 2,
    "broadcast": 2,
    "reduce": 3,
    "all_gather": 2,
    "all_gather_into_tensor": 2,
    "gather": 3,
    "scatter": 3,
    "reduce_scatter": 3,
    "reduce_scatter_tensor": 3,
    "all_to_all": 2,
    "all_to_all_single": 4,
    "send": 2,
    "recv": 2,
    "isend": 2,
    "irecv": 2,
}
ON_OBJECTS = {"all_gather_object": 2, "gather_object": 3, "broadcast_object_list": 2, "scatter_object_list": 3}
POINT_TO_POINT = ("send", "recv", "isend", "irecv")
_GROUP_POSITIONS = {**ON_TENSORS, **ON_OBJECTS, "barrier": 0, "monitored_barrier": 0, "new_group": 9}
CHECKPOINTING = frozenset(
    [f"checkpoint.{name}" for name in ("save", "load", "async_save")]
    + [
        f"fsdp.FullyShardedDataParallel.{name}"
        for name in ("optim_state_dict", "full_optim_state_dict", "summon_full_params")
    ]
)
# Methods of accelerate's and Lightning's objects, which are recognised by their names alone.
FRAMEWORK_COLLECTIVES = frozenset({"wait_for_everyone", "gather_for_metrics", "barrier", "all_gather", "all_reduce"})


def environment_variable(name: Value | None, call: Call) -> Value:
    key = constant(name)
    if key in RANK_VARIABLES:
        return Rank(RANK_VARIABLES[key], call.site)
    return SEVERAL if key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS") else UNKNOWN


def function(it: Interpreter, name: str, call: Call) -> Value:
    if name in ("is_available", "is_initialized", "is_nccl_available"):
        return Assumed(True) if name != "is_initialized" or it.world.get("process_group") else UNKNOWN
    if name == "get_world_size":
        return SEVERAL if not call.values else UNKNOWN
    if name == "get_rank":
        return Rank(None if call.values else "global", call.site)
    if name == "get_node_local_rank":
        return Rank("local", call.site)
    if name == "init_process_group":
        it.store(it.world, "process_group", call.site)
        it.store(it.world, "rank_is_local", getattr(call.kwargs.get("rank"), "scope", None) == "local")
        it.store(it.world, "backend", call.get(0, "backend") or UNKNOWN)
        if not it.world.get("current_device") and len(it.frames) == 2 and not call.site.source.mentions("set_device"):
            it.store(it.world, "current_device", FIRST)
        return NONE
    if name not in _GROUP_POSITIONS:
        return UNKNOWN
    group = call.get(_GROUP_POSITIONS[name], "group")
    everyone = is_none(group) or (isinstance(group, External) and group.name.endswith("WORLD"))
    everyone = everyone and name not in POINT_TO_POINT and not call.kwargs.get("use_local_synchronization")
    collective = Collective(name, call.site, everyone, call)
    it.collectives.append(collective)
    it.listener.tell("collective", collective)
    _agree(it, call)
    return UNKNOWN


def on_default_group(collective: Collective) -> bool:
    return collective.call is not None and is_none(collective.call.get(_GROUP_POSITIONS[collective.name], "group"))


def spawn(it: Interpreter, call: Call) -> Value:
    """`torch.multiprocessing.spawn`. The index that it passes counts within one machine."""
    return _child(it, call.get(0, "fn"), [Rank("local")], call.get(1, "args"), call, forked=False)


def process(it: Interpreter, call: Call) -> Value:
    forks = not call.site.source.mentions("set_start_method")
    return _child(it, call.get(None, "target"), [], call.get(None, "args"), call, forked=forks)


def pool(it: Interpreter, call: Call) -> Value:
    forks = not call.site.source.mentions("set_start_method") and it.world.get("uses_gpu") is True
    return Object("pool", call.site, forked=forks)


def pooled(it: Interpreter, pool: Object, call: Call) -> Value:
    return _child(it, call.get(0, "func"), [], UNKNOWN, Call("", pool.site, []), forked=pool.state["forked"])


def _child(
    it: Interpreter, target: Value | None, first: list[Value], given: Value | None, call: Call, forked: bool
) -> Value:
    exact = given is None or (isinstance(given, Sequence) and given.row.exact)
    arguments = list(given.row.items) if isinstance(given, Sequence) and exact else []
    worker = Call("", call.site, [*first, *arguments], open=not exact or "kwargs" in call.kwargs)

    def child() -> Value:
        it.store(it.world, "current_device", FIRST if it.deep else None)
        if forked and it.world.get("uses_gpu") is True:
            it.store(it.world, "forked_after_cuda", call.site)
        return it.call(target or UNKNOWN, worker)

    it.attempt(child)
    return UNKNOWN


def _agree(it: Interpreter, call: Call) -> None:
    """After a collective, what it was given no longer differs between ranks."""
    for tensor in tensors_in(*call.values):
        tensor.varies = None
    node = call.node_of(0, "tensor")
    while isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)):  # `loss.detach()` shares the memory of `loss`
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Name):
        for tensor in tensors_in(look_up(it, node.id)):
            tensor.varies = None
    for value in call.values:
        if isinstance(value, Sequence):
            items = tuple(item if isinstance(item, Tensor) else unknown(None) for item in value.row.items)
            it.store(value.state, "row", Row(items, value.row.exact))
