"""Questions about the program that several rules ask."""

from __future__ import annotations

import ast
import re
from typing import Any

from drygpu.idioms import POINT_TO_POINT
from drygpu.lint.flow.events import Assignment, Call, Collective, Divergence, Mismatch, first_for_everyone
from drygpu.lint.flow.interpreter import Interpreter, VisibleDevices
from drygpu.lint.flow.placed import CPU, Module, Tensor
from drygpu.lint.flow.values import constant
from drygpu.lint.source import SourceNode, last_name


def moved_to_none(mismatch: Mismatch) -> SourceNode | None:
    """The `.to(None)` that should have moved the stray tensor or layer."""
    if layer := mismatch.layer:
        return layer.noted("moved to None") if layer.device == CPU else None
    origin = mismatch.origin
    return origin.site if origin and origin.how == "none" else None


def is_model_input(it: Interpreter, mismatch: Mismatch) -> bool:
    """Whether the stray tensor was made outside the model, left on the CPU, and then handed to it."""
    origin = mismatch.origin
    if origin is None or origin.holder or mismatch.stray.device != CPU:
        return False
    handed_over = bool(it.calling) and not isinstance(origin.receiver, Module) and not it.alone
    return origin.how == "loader" or (origin.how == "factory" and handed_over and isinstance(mismatch.other, Module))


def is_guarded_by(site: SourceNode, pattern: str) -> bool:
    """Whether the test of an `if` around the node matches the pattern, in any case."""
    return any(re.search(pattern, test, re.IGNORECASE) for test in site.tests())


def inside_device_call(node: ast.expr) -> ast.expr:
    """The `x` of `torch.device(x)`. Any other expression is returned as it is."""
    while isinstance(node, ast.Call) and last_name(node) == "device" and node.args:
        node = node.args[0]
    return node


def uses_nccl(it: Interpreter) -> bool:
    return str(constant(it.world.backend)).lower() == "nccl" and is_distributed(it)


def is_distributed(it: Interpreter) -> bool:
    return it.has_happened(it.world.process_group or it.world.wrapped_for_ranks)


def sees_one_gpu(it: Interpreter) -> bool:
    """Whether each rank has narrowed CUDA_VISIBLE_DEVICES to a GPU of its own, which it then calls cuda:0."""
    visible = it.world.visible_devices
    return visible is not None and not (isinstance(visible, VisibleDevices) and visible.numbers is not None)


def needs_gpu_per_rank(it: Interpreter) -> bool:
    """Whether NCCL joins several ranks that all see the same GPUs, so that each has to choose its own."""
    started = it.world.process_group
    is_one_process = isinstance(started, SourceNode) and re.search(r"world_size=1\b", started.code)
    return uses_nccl(it) and not (sees_one_gpu(it) or is_one_process)


def is_trainable(assignment: Assignment) -> bool:
    """Whether an assignment gives a module parameters that it did not have."""
    value = assignment.value
    if isinstance(value, Module):
        old = assignment.previous.tree() if isinstance(assignment.previous, Module) else []
        fresh = (part for part in value.tree() if part not in old and part.state.born > assignment.owner.state.born)
        return any(part.has_own_weights() and not part.frozen for part in fresh)
    made = value.site if isinstance(value, Tensor) and value.role == "parameter" else None
    is_new = made is not None and last_name(made.node) == "Parameter" and "requires_grad=False" not in made.code
    return is_new and made.node.lineno >= getattr(assignment.site.enclosing(ast.FunctionDef), "lineno", 0)  # type: ignore[union-attr]


def may_load_tensors(call: Call) -> bool:
    """Whether the receiver of `load_state_dict` may be a model or an optimizer, by its name."""
    return not re.search("sched|scaler|sampler|loader|meter|logger", call.subject.code, re.IGNORECASE)


def handles_both_cases(site: SourceNode) -> bool:
    """Whether the code chooses between a wrapped and a plain model here, so that this line gets the plain one."""
    exits = site.at(site.statement().ancestors()[0]).cached(_early_returns)
    choices = site.conditions() + [site.at(node) for node in exits if node.end_lineno < site.node.lineno]
    return any(_chooses_by_wrapper(choice, site) for choice in choices)


def _early_returns(block: SourceNode) -> list[Any]:
    statements = getattr(block.node, "body", [])
    return [node for node in statements if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)]


def _chooses_by_wrapper(choice: SourceNode, site: SourceNode) -> bool:
    """Whether the test asks about the model, or the side that `site` is not on goes through `.module`."""
    node, around = choice.node, [site.node, *site.ancestors()]
    sides = [side if isinstance(side, list) else [side] for side in (node.body, node.orelse)]
    others = [part for side in sides if not any(part in around for part in side) for part in side]
    asks = re.search(r"hasattr\(|isinstance\(", ast.unparse(node.test))
    return bool(asks) or any(".module" in ast.unparse(part) for part in others)


def one_sided(divergence: Divergence) -> tuple[Collective, int] | None:
    """A collective that the ranks on one side of an `if` make while the others make none, and that side."""
    if "raise" in divergence.exits:
        return None
    paths = [
        side + ([] if exit else divergence.skipped)
        for side, exit in zip(divergence.sides, divergence.exits, strict=True)
    ]
    for side, (own, other) in enumerate((paths, reversed(paths))):
        needed = first_for_everyone(own)
        if needed and all(collective.name in POINT_TO_POINT for collective in other):
            node = divergence.site.node
            opposite = "\n".join(map(ast.unparse, node.body if side else node.orelse))
            # With `a and b`, it may be the part that all ranks agree on which sends them to the other side.
            is_mixed = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And) == bool(side)
            if f"{needed.name}(" not in opposite and not (is_mixed and divergence.condition.varies == "rank"):
                return needed, side
    return None


def unconditional_collectives(divergence: Divergence) -> tuple[list[str], list[str]]:
    """The collectives on the two sides of a test on the rank, if both sides make theirs unconditionally."""
    first, second = divergence.sides
    depth = len(divergence.site.conditions()) + 1 if first and second else 0
    plain = all(each.everyone and each.call and len(each.site.conditions()) == depth for each in first + second)
    if not (depth and plain) or any(divergence.exits) or divergence.condition.varies != "rank":
        return [], []
    return [each.name for each in first], [each.name for each in second]
