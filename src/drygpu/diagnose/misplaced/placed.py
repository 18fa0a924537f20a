"""The lines at which a tensor gets its device: a factory, a move, or a checkpoint."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import family, spellings
from drygpu.diagnose.misplaced.verdict import CHOICE, OMISSION, SUSPECT, Verdict
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow


def by_default(flow: Flow, factory: ast.Call, device: str) -> Verdict | None:
    name = syntax.text(factory.func)
    if device != "cpu":
        if not flow.sources.calls("set_default_device", "set_default_tensor_type"):
            return None  # it was made on the CPU, and something else moved it
        why = f"`{name}` has no `device=`, so it uses the default device."
        return Verdict(
            "factory-without-device", syntax.where(factory), why, "Pass the other operand's device.", OMISSION
        )
    like = "x.device" if in_forward(flow, factory) else "device"
    if spellings.takes_device(factory):
        why = f"`{name}` is called without `device=`."
        fix = f"Pass `device={like}` to `{name}`" + (
            ", where `x` is a tensor that it will meet." if "." in like else "."
        )
    else:
        why, fix = f"`{name}` always makes a CPU tensor.", f"Move the result with `.to({like})`."
    return Verdict("factory-without-device", syntax.where(factory), why, fix, SUSPECT)


def borrowed(flow: Flow) -> Verdict | None:
    """No line allocated a tensor that lives in a NumPy array's memory. If only one call can have made it, that did."""
    calls = flow.sources.calls("from_numpy", "as_tensor")
    moved = {syntax.receiver(node) for node in flow.sources.nodes() if spellings.is_move(node, flow)}
    left = [call for call in calls if call not in moved and not syntax.keyword(call, "device")]
    left = [call for call in left if in_forward(flow, call)] or left
    return by_default(flow, left[0], "cpu") if len(left) == 1 else None


def gathered(flow: Flow, wrapper: Value, device: str) -> Verdict | None:
    """DataParallel was told to put its outputs on another GPU than its first."""
    first = wrapper.members["device_ids"].scalar("0")
    if wrapper.scalar("output_device") == first or device != f"cuda:{wrapper.scalar('output_device')}":
        return None
    why, fix = (
        "DataParallel gathers its outputs on `output_device`.",
        f"Send what they meet to {device}, or drop `output_device`.",
    )
    return Verdict("hardcoded-device", family.construction(wrapper, flow.failure), why, fix, OMISSION)


def loaded(load: ast.Call, device: str) -> Verdict:
    if syntax.keyword(load, "map_location") or len(load.args) > 1:
        why = f"It is loaded onto {device}, and nothing moves it."
    else:
        why = f"`{syntax.text(load.func)}` puts each tensor on the device that it was saved from."
    fix = "Load with `map_location=device`, or move what was loaded."
    return Verdict("checkpoint-device", syntax.where(load), why, fix, SUSPECT)


def on_purpose(flow: Flow, call: ast.Call, argument: ast.expr | None, destination: str | None, device: str) -> Verdict:
    cause, shown = syntax.where(call), _shown(call)
    chosen = next((syntax.where(node, "the device is chosen here") for node in _choices(flow, argument)), None)
    if device == "cpu":
        fix = "Keep it on the other operand's device, or bring both to the CPU."
        return Verdict("hardcoded-device", cause, f"`{shown}` puts it there.", fix, OMISSION + 1, related=(chosen,))
    bare = destination == "cuda"
    why = f"`{shown}` names no GPU, so it means the current one." if bare else f"`{shown}` puts it there."
    if family.replica_device(flow.failure) and in_forward(flow, call):
        why = f"`{shown}` sends it to the same GPU in every DataParallel replica."
        fix = "Inside forward, drop the move (DataParallel has placed the inputs) or use an input's `.device`."
        return Verdict("hardcoded-device", cause, why, fix, SUSPECT, related=(chosen,), fixed_gpu=True)
    if family.replica_device(flow.failure):
        why = "DataParallel moves only a model's parameters and buffers, and arguments in tuples, lists and dicts."
        fix = "Pass it to forward as a tensor of its own, or register it as a buffer of the model."
        return Verdict("wrong-split", cause, why, fix, OMISSION)
    literal = syntax.literal(argument) is not None and flow.failure.rank is not None
    if bare or literal:
        fix = "Take the device from a tensor that it will meet: `x.device`."
        weight = SUSPECT + 0.5 if in_forward(flow, call) else CHOICE + 1
        return Verdict("hardcoded-device", cause, why, fix, weight, related=(chosen,), fixed_gpu=True)
    fix = "Send it to the device of the tensor that it meets."
    return Verdict(
        "hardcoded-device" if in_forward(flow, call) else "input-not-moved", cause, why, fix, CHOICE, related=(chosen,)
    )


def _shown(call: ast.Call) -> str:
    arguments = syntax.text(call, 1000).removeprefix(syntax.text(call.func, 1000))
    return (
        syntax.text(call)
        if len(syntax.text(call)) < 40 or spellings.is_factory(call)
        else f".{syntax.called(call)}{arguments}"
    )


def _choices(flow: Flow, argument: ast.expr | None) -> list[ast.AST]:
    nodes = flow.upstream(argument) if isinstance(argument, ast.Name | ast.Attribute | ast.Subscript) else ()
    return [node for node in nodes if str(syntax.literal(node)).startswith(("cuda", "cpu"))]


def in_forward(flow: Flow, node: ast.AST) -> bool:
    """Whether code runs as part of a module's forward, or at least inside a module's class or a helper of it."""
    scope = syntax.scope_of(node)
    depths = [position for position, (_, now) in enumerate(flow.stack) if syntax.scope_of(now) is scope]
    outer = flow.stack[depths[0] if depths else 0 :]
    if not any(frame.function == "forward" for frame, _ in outer):
        return getattr(scope, "name", "") == "forward"
    return (
        bool(depths)
        or syntax.class_of(node) is not None
        or any(getattr(syntax.scope_of(call), "name", "") == "forward" for call in flow.callers(scope))
    )
