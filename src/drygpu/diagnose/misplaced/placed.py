"""The lines at which a tensor gets its device: a factory, a move, or a checkpoint.

The main kinds are factory-without-device, hardcoded-device and checkpoint-device.
"""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import advice, family, spellings
from drygpu.diagnose.misplaced.verdict import CHOICE, DOUBTFUL, LIKELY, OMISSION, SUSPECT, UNMOVABLE, Verdict
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, returned
from drygpu.findings import Location
from drygpu.idioms import FACTORIES, OBJECT_COLLECTIVES


def by_default(flow: Flow, factory: ast.Call, device: str) -> Verdict | None:
    name = syntax.text(factory.func)
    if device != "cpu":
        if not flow.failure.switched("default device"):
            return None  # it was made on the CPU, and something else moved it
        why = f"`{name}` has no `device=`, so it uses the default device."
        fix = f"Pass `device={advice.DEVICE}` to `{name}`."
        return Verdict("factory-without-device", syntax.where(factory), why, fix, OMISSION)
    if syntax.called(factory) in FACTORIES:
        on_line = syntax.header(syntax.statement_of(factory))
        alike = [node for node in on_line if syntax.called(node) == syntax.called(factory)]
        which = "each " if sum(not syntax.keyword(node, "device") for node in alike) > 1 else ""
        why, fix = f"`{name}` is called without `device=`.", f"Pass `device={advice.DEVICE}` to {which}`{name}`."
    else:
        why, fix = f"`{name}` always makes a CPU tensor.", advice.move(factory)
    return Verdict("factory-without-device", syntax.where(factory), why, fix, SUSPECT)


def borrowed(flow: Flow) -> Verdict | None:
    """For a tensor that lives in a NumPy array's memory, and so has no origin: the one call that may have made it."""
    model = flow.failure.running_model
    forwards = [forward for part in (model.modules() if model else ()) for forward in flow.methods(part, "forward")]
    outputs = (value for forward in forwards for value in returned(forward))
    nodes = list(flow.upstream(*flow.running_nodes, *outputs, entering=("forward",)))
    moved = {syntax.receiver(node) for node in nodes if spellings.is_move(node, flow)}
    calls = [call for call in syntax.calls_among(nodes) if syntax.called(call) in ("from_numpy", "as_tensor")]
    left = [call for call in calls if call not in moved and not syntax.keyword(call, "device")]
    return by_default(flow, left[0], "cpu") if len(left) == 1 else None


def gathered(flow: Flow, wrapper: Value, device: str) -> Verdict | None:
    """DataParallel was told to put its outputs on another GPU than its first."""
    first = wrapper.members["device_ids"].scalar("0")
    if wrapper.scalar("output_device") == first or device != f"cuda:{wrapper.scalar('output_device')}":
        return None
    why = "DataParallel gathers its outputs on `output_device`."
    fix = f"Send what they meet to {device}, or drop `output_device`."
    return Verdict("hardcoded-device", family.construction(wrapper, flow.failure), why, fix, OMISSION)


def loaded(load: ast.Call, device: str) -> Verdict:
    if syntax.keyword(load, "map_location") or len(load.args) > 1:
        why = f"It is loaded onto {device}, and nothing moves it."
        fix = f"Change `map_location` to `{advice.DEVICE}`, or move what was loaded."
    else:
        why = f"`{syntax.text(load.func)}` puts each tensor on the device that it was saved from."
        fix = f"Pass `map_location={advice.DEVICE}` to `{syntax.text(load.func)}`."
    return Verdict("checkpoint-device", syntax.where(load), why, fix, SUSPECT)


def unpickled(flow: Flow, call: ast.AST) -> Verdict | None:
    """A helper that unpickles serves any object, so the cause is the running line that asked it for this one."""
    is_pickle = syntax.imported(getattr(call, "func", None)) in ("pickle.load", "pickle.loads")
    if not is_pickle and syntax.called(call) not in OBJECT_COLLECTIVES:
        return None
    calls = (node for node in flow.upstream(flow.crash) if isinstance(node, ast.Call) and flow.callees(node))
    asking = (node for node in calls if flow.running(syntax.scope_of(node)) and call in flow.upstream(node))
    cause = call if flow.running(syntax.scope_of(call)) else next(asking, call)
    why = "A pickled tensor arrives on the GPU that its sender had it on."
    fix = "Move the tensors to the CPU before they are sent, or move what arrives here to one device."
    related = (syntax.where(call, "it is unpickled here"),)
    return Verdict("input-not-moved", syntax.where(cause), why, fix, LIKELY, related=related)


def on_purpose(flow: Flow, call: ast.Call, argument: ast.expr | None, destination: str | None, device: str) -> Verdict:
    cause, shown, fix = syntax.where(call), _shown(call), redirected(call, argument)
    related = (setting(flow, argument, device),)
    if device == "cpu":
        if spellings.is_move(call, flow):  # a move to the CPU is there for a reason, which dropping it would undo
            fix = "Bring both operands to one device where they meet. Keep this move if other code needs it on the CPU."
        why, kept = f"`{shown}` puts it there.", spellings.is_move(call, flow) and _is_stored(flow, call, argument)
        return Verdict("hardcoded-device", cause, why, fix, LIKELY, related=related, deliberate=kept)
    bare = destination == "cuda"
    why = f"`{shown}` names no GPU, so it means the current one." if bare else f"`{shown}` puts it there."
    if family.replica_device(flow.failure) and in_forward(flow, call):
        why = f"`{shown}` sends it to the same GPU in every DataParallel replica."
        return Verdict("hardcoded-device", cause, why, fix, SUSPECT, related=related, fixed_gpu=True)
    if family.replica_device(flow.failure):
        why = "DataParallel moves only a model's parameters and buffers, and arguments in tuples, lists and dicts."
        fix = "Pass it to forward as a tensor of its own, or register it as a buffer of the model."
        return Verdict("wrong-split", cause, why, fix, OMISSION)
    if bare or (syntax.literal(argument) is not None and flow.failure.rank is not None):
        weight = UNMOVABLE if in_forward(flow, call) else DOUBTFUL
        return Verdict("hardcoded-device", cause, why, fix, weight, related=related, fixed_gpu=True)
    kind = "hardcoded-device" if in_forward(flow, call) else "input-not-moved"
    return Verdict(kind, cause, why, fix, CHOICE, related=related)


def redirected(call: ast.Call, argument: ast.expr | None) -> str:
    """The fix that aims a move or a factory at the right device."""
    otherwise, holder = f"Send it to `{advice.DEVICE}` instead.", syntax.receiver(call)
    if argument is not None and isinstance(given := syntax.parent(argument), ast.keyword):
        return advice.replace(given, f"device={advice.DEVICE}", otherwise)
    if holder is None or syntax.called(call) not in ("to", "cuda"):
        return otherwise
    rest = [ast.unparse(each) for each in (*call.args, *call.keywords) if each is not argument]
    return advice.replace(call, f"{ast.unparse(holder)}.to({', '.join([advice.DEVICE, *rest])})", otherwise)


def setting(flow: Flow, argument: ast.AST | None, device: str) -> Location | None:
    """The one constant behind a device argument that can have named this device."""
    nodes = flow.upstream(argument) if syntax.literal(argument) is None else ()
    named = [node for node in nodes if syntax.literal(node) in (device, device.partition(":")[0])]
    place = syntax.only_line(named)
    return place and Location(place.file, place.line, "the device is chosen here")


def is_copy_from_a_gpu(flow: Flow, tensor: Value) -> bool:
    """Whether a move made this CPU tensor. A move from the CPU to the CPU makes nothing, unless it casts."""
    return not tensor.on_gpu and any(
        syntax.called(made) in ("to", "cpu") and len(made.args) <= 1 and not syntax.keyword(made, "dtype")
        for made in flow.sources.candidates(tensor.origin)
        if isinstance(made, ast.Call) and spellings.is_move(made, flow)
    )


def _is_stored(flow: Flow, move: ast.Call, argument: ast.expr | None) -> bool:
    """Whether a GPU tensor is moved to the CPU to be kept there, in an attribute or a container. That is offloading."""
    copies = (each for each in flow.failure.objects if each.is_tensor and located(each.origin) == syntax.where(move))
    is_spelt_out = syntax.called(move) == "cpu" or syntax.literal(argument) == "cpu"
    if not is_spelt_out and not any(is_copy_from_a_gpu(flow, each) for each in copies):
        return False
    statement = syntax.statement_of(move)
    targets = getattr(statement, "targets", ())
    added = isinstance(statement, ast.Expr) and syntax.called(statement.value) in ("append", "save_for_backward")
    return added or any(isinstance(target, ast.Attribute | ast.Subscript) for target in targets)


def _shown(call: ast.Call) -> str:
    arguments = syntax.text(call, 1000).removeprefix(syntax.text(call.func, 1000))
    is_short = len(syntax.text(call)) < 40
    return syntax.text(call) if is_short or spellings.is_factory(call) else f".{syntax.called(call)}{arguments}"


def in_forward(flow: Flow, node: ast.AST) -> bool:
    """Whether code runs as part of a module's forward, or at least inside a module's class or a helper of it."""
    scope = syntax.scope_of(node)
    depths = [position for position, (_, now) in enumerate(flow.stack) if syntax.scope_of(now) is scope]
    outer = flow.stack[depths[0] if depths else 0 :]
    if not any(frame.function == "forward" for frame, _ in outer):
        return syntax.function_name(node) == "forward"
    return bool(depths or syntax.class_of(node)) or "forward" in map(syntax.function_name, flow.callers(scope))
