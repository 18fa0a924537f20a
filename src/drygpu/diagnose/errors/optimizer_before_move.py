"""An optimizer's state stays where the parameters were when the state was made or loaded."""

from __future__ import annotations

from drygpu.diagnose.errors.device_mismatch import is_mismatch
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family, placed
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    optimizer = failure.instance("Optimizer")
    if optimizer is None or not (is_mismatch(failure) or "state_steps" in failure.headline):
        return None
    parameters = [tensor for tensor in optimizer.members["param_groups"].tensors(4) if tensor.shape]
    homes = {tensor.device for tensor in parameters}
    left = [tensor for tensor in optimizer.members["state"].tensors() if tensor.shape and tensor.device not in homes]
    if not left or not parameters:
        return None
    link = family.registrar(parameters[0])
    moved = family.last_move(link.module) if link else None
    move = moved.move.site if moved else None
    loaded, built = optimizer.history.loaded, optimizer.made
    situation = f"{optimizer.type}'s state is on {left[0].device} but its parameters are on {parameters[0].device}."
    if placed.is_copy_from_a_gpu(Flow(failure), left[0]) and not loaded:
        why = "The state was offloaded, and is not brought back before this step."
        fix = "Move the state back to its parameters' device before each `step()`."
        related = [located(left[0].origin, "it is moved to the CPU here")]
        return failure.finding("device-mismatch", f"{situation} {why}", failure.crash, fix, related)
    if loaded:
        why = "`load_state_dict` put the state where the parameters were at the time, and they moved later."
        cause, fix = located(loaded), "Move the model first, then load the optimizer's state."
    elif built and left[0].origin and left[0].origin.whole_line == built:
        why = "It makes its state when it is built, and the model moved later."
        cause, fix = located(built), "Move the model first, then build the optimizer."
    else:
        why = "It had already taken steps when the model moved, and its state does not follow."
        cause, fix = located(move), "After the move, run `optimizer.load_state_dict(optimizer.state_dict())`."
    related = [located(move, "the model is moved here")]
    return failure.finding("optimizer-before-move", f"{situation} {why}", cause, fix, related)
