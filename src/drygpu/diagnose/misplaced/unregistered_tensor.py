"""A tensor that a module keeps in a plain attribute, where `.to()` and DataParallel do not look."""

from __future__ import annotations

import ast

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import advice, family, registered, spellings, tree
from drygpu.diagnose.misplaced.family import Hold
from drygpu.diagnose.misplaced.verdict import DEFECT, SUSPECT, Verdict
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow


def explain(flow: Flow, tensor: Value) -> Verdict | None:
    failure = flow.failure
    for hold in family.plain_holds(tensor):
        if hold.attribute.endswith("_hooks"):
            continue  # a hook's own tensor, which the module cannot register
        owner = family.original(hold.module, failure)
        moved = family.last_move(owner)
        if not _was_there_from_the_start(flow, hold, tensor, moved.move.clock if moved else 0):
            continue
        if not moved and not owner.users:  # a library's module, such as a metric, moves its own tensors
            return _library_module(flow, tensor, owner)
        state = family.root(hold.module).weights()
        missed = moved and moved.move.device and not spellings.may_be(moved.move.device, tensor.device)
        if state and not missed and all(each.device == tensor.device for each in state):
            return None if tensor.on_gpu else registered.explain(flow, state[0])  # the whole model is here too
        mover = "DataParallel copies" if hold.module.replica and tensor.on_gpu else "`.to()` moves"
        cause = hold.assignment(failure) or located(tensor.origin)
        return Verdict(
            "unregistered-tensor",
            cause,
            f"{mover} only parameters and buffers, and `self.{hold.attribute}` of {owner.type} is a plain attribute.",
            _fix(hold, tensor, flow.sources.statement(cause)),
            DEFECT,
            f"self.{hold.path}",
            (moved and located(moved.move.site, "the model is moved here"),),
            tree.around(owner, failure),
        )
    return None


def _library_module(flow: Flow, tensor: Value, owner: Value) -> Verdict | None:
    failure, top = flow.failure, family.root(owner)
    if hidden := registered.unregistered(failure, tensor, top):
        return hidden
    built = family.construction(top, failure)
    why, fix = "It is built there and never moved.", f"Move it with `.to({advice.DEVICE})`."
    return Verdict("module-not-moved", built, why, fix, SUSPECT, family.dotted(top, failure)) if built else None


def _was_there_from_the_start(flow: Flow, hold: Hold, tensor: Value, moved_at: int) -> bool:
    """A tensor that forward stores or caches was on the wrong device before it became an attribute."""
    made = flow.sources.at(tensor.origin)
    if (
        made
        and syntax.class_of(made)
        and (flow.running(syntax.scope_of(made)) or syntax.function_name(made) == "forward")
    ):
        return syntax.function_name(made) == "__init__"
    entry = family.original(hold.module, flow.failure).history.assigned.get(hold.attribute)
    if entry is None or entry.clock < moved_at:
        return True
    statement = flow.sources.statement(entry.site)
    return statement is None or syntax.function_name(statement) == "__init__"


def _fix(hold: Hold, tensor: Value, assignment: ast.AST | None) -> str:
    name = hold.attribute
    if tensor.parameter and hold.via:
        kind = "Dict" if "dict" in hold.via[0].type.lower() else "List"
        return f"Make `self.{name}` an nn.Parameter{kind}.{advice.NEW_KEYS}"
    if "Copy" in tensor.grad_fn:
        return f"Assign the nn.Parameter itself, without `.cuda()` or `.to()`, and move the module.{advice.NEW_KEYS}"
    if hold.via:
        return f"Move the tensors of `self.{name}` to the input's device where they are used, or make each a buffer."
    fix = f'Register it: `self.register_buffer("{name}", ..., persistent=False)`.'
    if isinstance(assignment, ast.Assign) and list(map(ast.unparse, assignment.targets)) == [f"self.{name}"]:
        registering = f'self.register_buffer("{name}", {ast.unparse(assignment.value)}, persistent=False)'
        fix = advice.replace(assignment, registering, fix)
    return f"{fix} With `persistent=False` the keys of checkpoints stay as they are."
