"""Moves that were written and had no effect on a tensor: the kinds discarded-move, move-to-none and input-not-moved."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import advice, spellings
from drygpu.diagnose.misplaced.verdict import DEFECT, LIKELY, OMISSION, Verdict
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.flow import Flow, walk


def moves_in(flow: Flow, scope: ast.AST, device: str) -> Iterator[ast.Call]:
    """The moves of a function that lead away from `device`."""
    for node in syntax.within(scope):
        if isinstance(node, ast.Call) and spellings.is_move(node, flow):
            destination, moved = spellings.destination(node, flow), flow.value(syntax.receiver(node))
            leaves = destination != device and (destination != "cpu" or device == "cpu")
            if leaves and not (moved and moved.is_module):
                yield node


def of_tensor(flow: Flow, tensor: Value) -> Verdict | None:
    """A move in a running function whose operand, by the snapshot, still is this very tensor."""
    for now in flow.running_nodes:
        for move in moves_in(flow, syntax.scope_of(now), tensor.device):
            is_aimed_at_none = spellings.is_none(spellings.device_argument(move, flow), flow)
            if syntax.end(move) > syntax.start(now) and not is_aimed_at_none:
                continue
            holder = _subject(move)
            held = flow.value(holder, even_if_rebound=True)
            if isinstance(holder, ast.Name) and (items := _loop_over(holder)):
                held = flow.value(items) or held
            if held and any(each.same_memory(tensor) for each in held.tensors()) and (verdict := _judge(flow, move)):
                return verdict
    return None


def of_name(flow: Flow, use: ast.Name | ast.Attribute, device: str) -> Verdict | None:
    """A discarded move of this name, found in the source alone."""
    name = syntax.text(use)
    region = syntax.class_of(use) if name.startswith("self.") else None
    methods = [node for node in ast.walk(region) if isinstance(node, syntax.Function)] if region else []
    reaching, _ = bindings.reaching(use) if isinstance(use, ast.Name) else ([], False)
    since = max((each.position for each in reaching), default=(0, 0))
    for scope in methods if region else [syntax.scope_of(use)]:
        for move in moves_in(flow, scope, device):
            holder = _subject(move)
            items = _loop_over(holder) if isinstance(holder, ast.Name) else None
            named = any(each and syntax.text(each) == name for each in (holder, items))
            if named and (region or since < syntax.start(move) < syntax.start(use)) and (verdict := _judge(flow, move)):
                return verdict
    return None


def skipped(flow: Flow, use: ast.Name, found: list[bindings.Binding], tensor: Value) -> Verdict | None:
    """`x = x.cuda()` in a branch that did not run, since `x` is still on the CPU where it is used."""
    around = set(syntax.ancestors(use))
    for binding in found if tensor.device == "cpu" else ():
        move, branch = binding.value, syntax.parent(binding.statement)
        if move is None or not isinstance(branch, ast.If) or branch in around or not spellings.is_move(move, flow):
            continue
        to_gpu = str(spellings.destination(move, flow)).startswith(("cuda", "gpu"))
        if to_gpu and syntax.word(syntax.receiver(move)) == use.id:
            why = f"`{syntax.text(move)}` would move it, but the program does not take that branch."
            fix = "Make that move whenever the tensors that it meets are on a GPU."
            related = (syntax.where(move, "this move is skipped"),)
            return Verdict("input-not-moved", syntax.where(branch.test), why, fix, OMISSION, related=related)
    return None


def after(flow: Flow, made: ast.AST, device: str) -> Verdict | None:
    """A discarded move of the name that `made` is assigned to, further down its function."""
    statement = syntax.statement_of(made)
    names = [syntax.text(target) for target in getattr(statement, "targets", ())]
    for move in moves_in(flow, syntax.scope_of(made), device) if names else ():
        holder = _subject(move)
        if syntax.start(move) > syntax.start(statement) and holder and syntax.text(holder) in names:
            return _judge(flow, move)
    return None


def _subject(move: ast.Call) -> ast.expr | None:
    """`x` in `x.float().to(device)`."""
    holder = syntax.receiver(move)
    while holder is not None and (inner := syntax.receiver(holder)):
        holder = inner
    return holder


def _loop_over(name: ast.Name) -> ast.expr | None:
    """`batch` for the `item` of `for item in batch`, `batch.values()` or `batch.items()`, in a loop that only moves."""
    reaching, _ = bindings.reaching(name)
    for binding in reaching[:1]:
        if isinstance(binding.statement, ast.For) and len(binding.statement.body) == 1:
            whole = binding.statement.iter
            return syntax.receiver(whole) if syntax.called(whole) in ("values", "items") else whole
    return None


def _judge(flow: Flow, move: ast.Call) -> Verdict | None:
    holder, argument = _subject(move), spellings.device_argument(move, flow)
    assert holder is not None
    name = syntax.text(holder)
    if argument is not None and spellings.is_none(argument, flow):
        return to_none(move, argument)
    whole: ast.AST = move
    while isinstance(above := syntax.parent(whole), ast.Attribute | ast.Call | ast.Tuple | ast.ListComp):
        if isinstance(above, ast.Call) and above.func is not whole:
            return None  # an argument: its result is used
        whole = above
    if isinstance(above, ast.Expr):
        why = f"`{syntax.text(move)}` returns a moved copy, and the copy is thrown away."
        fix = advice.replace(move, f"{name} = {ast.unparse(move)}", f"Assign the result to `{name}`.")
        return Verdict("discarded-move", syntax.where(move), why, fix, DEFECT)
    to_name = isinstance(above, ast.Assign) and isinstance(above.targets[0], ast.Name)
    if to_name and isinstance(holder, ast.Name) and (items := _loop_over(holder)):
        why = f"The moved copy goes to the loop's variable, and `{syntax.text(items)}` keeps the old tensor."
        device = ast.unparse(argument) if argument else advice.DEVICE
        fix = f"In place of the loop, write `{advice.moving(ast.unparse(items), flow.value(items), device)}`."
        return Verdict("discarded-move", syntax.where(move), why, fix, DEFECT)
    return None


def to_none(call: ast.AST, argument: ast.AST) -> Verdict:
    why = f"`{syntax.text(argument)}` is None here, which leaves the tensor where it is."
    return Verdict(
        "move-to-none", syntax.where(call), why, "Pass the device that was really chosen, and refuse None.", DEFECT
    )


def beside(flow: Flow, binding: bindings.Binding, scopes: Iterable[ast.AST], device: str) -> Verdict | None:
    """The line that moves other parts of the batch that a binding unpacks."""
    for scope in scopes:
        for move in moves_in(flow, scope, device):
            if binding.value in list(walk([syntax.receiver(move)], lambda node: _taken_from(flow, node))):
                left = flow.value(binding.target, even_if_rebound=True)
                is_here = scope is syntax.scope_of(binding.target) and left is not None and left.is_tensor
                return partial(move, ast.unparse(binding.target) if is_here else None)
    return None


def partial(move: ast.Call, left: str | None = None) -> Verdict:
    """`left` is the variable that holds the part that was not moved."""
    why = f"`{syntax.text(move)}` moves another part of the batch, but nothing moves this one."
    given = syntax.argument(move, 0, "device") if syntax.called(move) == "to" else None
    device = ast.unparse(given) if given else advice.DEVICE
    fix = f"Move it along with the rest of the batch. `drygpu.place(batch, {device})` moves every tensor in one."
    if left == syntax.word(syntax.receiver(move)):
        why = f"`{syntax.text(move)}` makes a moved copy for this line alone, and `{left}` stays where it was."
    fix = f"Move it too: `{left} = {left}.to({advice.DEVICE})`." if left else fix
    return Verdict("input-not-moved", syntax.where(move), why, fix, LIKELY)


def _taken_from(flow: Flow, node: ast.AST) -> Sequence[ast.AST | None]:
    """One step back, to the expressions that a value was taken out of without any computation."""
    if isinstance(node, ast.Name):
        found, passed = flow.definitions(node)
        return [*(binding.value for binding in found), *passed]
    if isinstance(node, ast.Subscript | ast.Attribute | ast.Starred):
        return [node.value]
    return node.elts if isinstance(node, ast.Tuple) else [syntax.receiver(node)]
