"""Why a parameter or buffer is not where the rest of the program is, from its module's history.

The main kinds are module-not-moved, unregistered-module, layer-replaced and replica-uses-original.
"""

from __future__ import annotations

import ast
import dataclasses

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import advice, family, placed, spellings, tree
from drygpu.diagnose.misplaced.family import Hold
from drygpu.diagnose.misplaced.verdict import CHOICE, DEFECT, LIKELY, OMISSION, SETTLED, SUSPECT, Verdict
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Location
from drygpu.protocol.snapshot import Move


def explain(flow: Flow, tensor: Value) -> Verdict | None:
    """`tensor` is registered in a module."""
    failure, modules = flow.failure, family.modules_above(tensor)
    if modules[-1].replica:
        return None  # a replica's copies are where DataParallel put them
    if verdict := _original_in_replica(failure, tensor) or unregistered(failure, tensor, family.root(tensor)):
        return verdict
    if tensor.on_gpu and family.replica_device(failure):
        return _reached_directly(failure, tensor)
    if verdict := _tied(failure, tensor):
        return verdict
    moved = family.last_move(modules[0])
    if moved is None:
        return _never_moved(failure, tensor)
    module, move = moved
    if move.device is None:
        return _moved_to_none(failure, module, move) or _never_moved(failure, tensor)
    return _added_later(flow, tensor, module, move) or _moved_there(failure, tensor, module, move)


def _original_in_replica(failure: Failure, tensor: Value) -> Verdict | None:
    modules = family.modules_above(tensor)
    if not family.replica_device(failure) or not any(module.is_a("DataParallel") for module in modules):
        return None
    holds = [hold for value in (tensor, *modules) for hold in family.plain_holds(value) if hold.module.replica]
    holds = [hold for hold in holds if not hold.attribute.startswith("_flat")]
    running = [frame.locals.get("self") for frame in failure.frames]
    named = {getattr(node, "attr", "") for now in Flow(failure).running_nodes for node in ast.walk(now)}
    hold = max(holds, key=lambda hold: (hold.attribute in named, hold.module in running), default=None)
    if hold is None:
        return None
    cause = hold.assignment(failure)
    why = (
        f"DataParallel copies `self.{hold.attribute}` as it is, "
        "so in every replica it still leads to the original module."
    )
    fix = (
        "Look the layer or method up on `self` inside forward (store its name, "
        f"or a flag) instead of keeping it in `self.{hold.attribute}`."
    )
    return Verdict("replica-uses-original", cause, why, fix, DEFECT, family.dotted(tensor, failure))


def _reached_directly(failure: Failure, tensor: Value) -> Verdict:
    """A replica uses a module that is none of its own: a global, or one that was passed in."""
    modules = family.modules_above(tensor)
    crossing = next((frame for frame in failure.user_frames if frame.locals.get("self") not in modules), None)
    why = (
        "This line uses a module that is no part of the DataParallel replica, "
        "so it was not copied to the replica's GPU."
    )
    fix = "Make it an attribute of the model and reach it through `self`."
    cause = crossing.location() if crossing else None
    return Verdict("replica-uses-original", cause, why, fix, DEFECT, family.dotted(modules[-1], failure))


def _tied(failure: Failure, tensor: Value) -> Verdict | None:
    """Two modules share the tensor and were moved to different devices. The later move took it from the other."""
    owners = [holder for holder, name in tensor.holders if holder.registers(name)]
    moves = sorted((moved.move for moved in map(family.last_move, owners) if moved), key=lambda move: move.clock)
    if len({move.device for move in moves}) < 2:
        return None
    why = "It is shared by two layers, and this move of one takes it away from the other."
    fix = "Keep layers that share a weight on one device."
    related = (located(moves[0].site, "the other layer is moved here"),)
    return Verdict(
        "hardcoded-device", located(moves[-1].site), why, fix, DEFECT, family.dotted(tensor, failure), related
    )


def unregistered(failure: Failure, tensor: Value, top: Value) -> Verdict | None:
    """`top`, the outermost module that has the tensor, may itself be hidden in another."""
    for hold in family.plain_holds(top):
        owner = family.original(hold.module, failure)
        moved = family.last_move(owner)
        elsewhere = family.devices(family.root(hold.module)) - {tensor.device}
        was_moved_away = moved and not spellings.may_be(moved.move.device, tensor.device)
        if family.root(owner) is top or not (elsewhere or was_moved_away):
            continue
        mover = "DataParallel" if hold.module.replica and tensor.on_gpu else "`.to()`"
        return Verdict(
            "unregistered-module",
            hold.assignment(failure),
            f"{_hiding(hold)} hides it from {mover}.",
            _registering(hold) + advice.NEW_KEYS,
            DEFECT,
            f"self.{hold.path}",
            (moved and located(moved.move.site, "the model is moved here"),),
            tree.around(owner, failure),
        )
    return None


def _hiding(hold: Hold) -> str:
    if not hold.via:
        return "An attribute that is set behind nn.Module's back"
    if hold.via[0].sort == "callable":
        return "A function that closes over it"
    return (
        f"A plain {hold.via[0].type}" if hold.via[0].sort == "container" else f"{hold.via[0].type} is no nn.Module, and"
    )


def _registering(hold: Hold) -> str:
    if hold.via and hold.via[0].sort == "container":
        container = "ModuleDict" if hold.via[0].type in ("dict", "OrderedDict") else "ModuleList"
        return f"Make `self.{hold.attribute}` an nn.{container}."
    if hold.via and hold.via[0].sort == "object":
        return f"Derive {hold.via[0].type} from nn.Module, or move what it holds yourself."
    return "Assign the layer itself to an attribute of the module."


def _never_moved(failure: Failure, tensor: Value) -> Verdict | None:
    part = _largest_part_with(tensor)
    built = family.construction(part, failure) if part.is_module else None
    if link := family.registrar(part):
        built = family.assignment(*link, failure) or built
    if built is None:  # it was loaded or copied whole
        made = failure.sources.at(tensor.origin)
        if isinstance(made, ast.Call) and syntax.called(made) == "load":
            return dataclasses.replace(placed.loaded(made, tensor.device), subject=family.dotted(part, failure))
        if (built := located(tensor.origin)) is None:
            return None
    if syntax.function_name(failure.sources.statement(built)) == "forward":
        why = "It is built anew inside forward, where no move reaches it."
        fix = f"Build the layer once, in `__init__`.{advice.NEW_KEYS}"
        return Verdict("module-not-moved", built, why, fix, DEFECT, f"The {part.type}")
    why = "It is built there and never moved."
    fix = f"Move it with `.to({advice.DEVICE})` before it is used or wrapped."
    weight, subject = CHOICE if tensor.on_gpu else LIKELY, family.dotted(part, failure)
    return Verdict("module-not-moved", built, why, fix, weight, subject, detail=tree.around(tensor, failure))


def _largest_part_with(tensor: Value) -> Value:
    """The outermost module, short of a wrapper, that is wholly on the tensor's device."""
    part = tensor
    for module in family.modules_above(tensor):
        if family.devices(module) != {tensor.device} or module.is_a("DataParallel", "DistributedDataParallel"):
            break
        part = module
    return part


def _moved_to_none(failure: Failure, module: Value, move: Move) -> Verdict | None:
    statement = failure.sources.statement(move.site)
    calls = [node for node in ast.walk(statement) if syntax.called(node) == "to"] if statement else []
    flow = Flow(failure)
    given = [argument for call in calls if (argument := spellings.device_argument(call, flow))]
    if not given and (statement is not None or move.dtype):
        return None  # it changes the dtype or the memory format
    name = f"`{syntax.text(given[0])}`" if given else "The device"
    why = f"{name} is None here, and `.to(None)` moves nothing."
    fix = "Pass the device that was really chosen, and refuse None."
    return Verdict("move-to-none", located(move.site), why, fix, DEFECT, family.dotted(module, failure))


def _added_later(flow: Flow, tensor: Value, moved: Value, move: Move) -> Verdict | None:
    failure, cause, part = flow.failure, None, tensor
    listed: list[Location] = []
    for module, name in family.lineage(tensor):
        entry = module.history.assigned.get(name)
        if entry and entry.clock > move.clock:
            cause, part = located(entry.site), module.members[name]
        if module is moved:
            break
    if cause is None:
        if spellings.may_be(move.device, tensor.device):
            return None
        part = _largest_part_with(tensor)
        built = family.construction(part, failure) if part.is_module and part is not moved else None
        cause, listed = syntax.sole(_data_assignments(flow, tensor), "this may have replaced it")
        cause = cause if cause or listed else built or located(tensor.origin)
    return Verdict(
        "layer-replaced",
        cause,
        "It was put into the model after the model was moved.",
        "Change the model before moving it, or give the new part the device of the one that it replaces.",
        DEFECT,
        family.dotted(part, failure),
        (located(move.site, "the model is moved here"), located(tensor.origin, "the new part is made here"), *listed),
        tree.around(tensor, failure),
    )


def _data_assignments(flow: Flow, tensor: Value) -> list[ast.AST]:
    """`weight.data = other` takes the other's device with it."""
    origin = located(tensor.origin)

    def gives_the_tensor(store: ast.Attribute) -> bool:
        if held := flow.value(store.value):
            return held is tensor
        given = list(flow.upstream(*flow.bound(bindings.binding_of(store))))
        return origin in map(syntax.where, given) if origin else "from_numpy" in map(syntax.called, given)

    return [store for store in flow.sources.stores("data") if flow.may_run(store) and gives_the_tensor(store)]


def _moved_there(failure: Failure, tensor: Value, module: Value, move: Move) -> Verdict:
    subject, cause, whole = family.dotted(module, failure), located(move.site), family.root(tensor)
    detail, flow = tree.around(tensor, failure), Flow(failure)
    calls = [call for call in syntax.calls_among(flow.sources.on_line(move.site)) if spellings.is_move(call, flow)]
    given = [spellings.device_argument(call, flow) for call in calls]
    related = tuple(placed.setting(flow, argument, tensor.device) for argument in given)
    fix = "Move the module and its inputs with one and the same `device`."
    if not tensor.on_gpu:
        modules = (module, *family.modules_above(module))
        was_on_gpu = any(str(each.device).startswith("cuda") for part in modules for each in part.history.moves)
        runs = any(frame.locals.get("self") in module.modules() for frame in failure.frames)
        offloaded = was_on_gpu and module is not whole and any(each.on_gpu for each in whole.weights())
        why, weight = "This line puts it there.", OMISSION
        if was_on_gpu or move.verb == "cpu":
            why, weight = "It is moved to the CPU here, in place, and never moved back.", SUSPECT
            fix = "Move it back afterwards, or move a copy."
        deliberate = offloaded or not (was_on_gpu or runs)  # the second is a copy of the weights, such as an average
        return Verdict("module-not-moved", cause, why, fix, weight, subject, related, detail, deliberate=deliberate)
    bare = not whole.is_a("DataParallel") and move.device == "cuda" and (move.verb == "to" or not any(given))
    fixed = bare or (failure.rank is not None and any(syntax.literal(argument) is not None for argument in given))
    why = "With no index, this move means the GPU that is current at the time." if bare else "This line puts it there."
    fix = placed.redirected(calls[0], given[0]) if len(calls) == 1 else fix
    weight = LIKELY if fixed else SETTLED
    return Verdict("hardcoded-device", cause, why, fix, weight, subject, related, detail, fixed)
