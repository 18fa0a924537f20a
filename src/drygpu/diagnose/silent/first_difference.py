"""What made the copies of a weight differ: the checksums show between which two lines it happened, and to what."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from drygpu.diagnose.hangs.rank_dependence import dependence, rank_use
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import Reached, between
from drygpu.diagnose.source.branches import tests_before
from drygpu.diagnose.source.flow import Flow, operands, overwritten
from drygpu.findings import Location
from drygpu.protocol.observations import Weights
from drygpu.protocol.site import CallStack, Site

_OF_WEIGHTS = ("parameters", "named_parameters", "state_dict", "grad", "weight", "bias", "module")
_WHOLE_MODEL = ("load_state_dict", "reset_parameters", "apply")
_DRAWS = ("rand", "normal", "uniform", "trunc_normal", "orthogonal", "xavier", "kaiming", "bernoulli", "reset_param")

What = Literal["steps", "gradients", "settings", "weights"]


@dataclass
class Difference:
    why: str
    cause: Location | None
    related: Sequence[Location] = ()
    what: What = "weights"  # the first thing that differs


class _Lead(NamedTuple):
    """Code that can come out differently on each rank."""

    node: ast.AST
    why: str


def explain(flow: Flow, wrap: CallStack, moments: list[list[Weights]], name: str) -> Difference:
    """`moments` has every rank's checksums at each step, up to the first at which the parameter `name` differs."""
    now, last = moments[-1], moments[-2] if len(moments) > 1 else []
    step = now[0].site
    if len({each.forwards for each in now}) > 1 or len({each.forwards for each in last}) > 1:
        found_tests = (_dividing_test(flow, each) for each in flow.sources.statements(step))
        tests = [_Lead(test, f"`{syntax.text(test.test)}` decides on the step") for test in found_tests if test]
        return _judged("steps", "The ranks take their optimizer steps after different batches", tests, [])
    if len({each.gradients.get(name) for each in last} - {None}) > 1:
        reached = between(flow, last[0].backward, last[0].site)
        writers = [each.gradient_writers.get(name) for each in last]
        lead = "The gradients are changed after they are averaged" if any(writers) else "The gradients differ by rank"
        return _of_writes(flow, "gradients", lead, reached, writers)
    if len({each.settings for each in last}) > 1:
        return of_settings(flow, wrap, moments[:-1])
    reached = between(flow, last[0].site if last else wrap, step)
    lead = "The weights are changed outside the optimizer's step, and nothing copies them between the ranks"
    known = {*wrap.lines, *(line for each in last for line in each.site.lines)}
    writers = [site for each in now if (site := each.writers.get(name)) and site.whole_line not in known]
    found = _of_writes(flow, "weights", lead, reached, writers)
    return found if found.cause or writers else replace(found, why="")


def of_settings(flow: Flow, wrap: CallStack, moments: list[list[Weights]]) -> Difference:
    """The optimizers' settings differ at the last of these moments."""
    now = moments[-1][0]
    reached = between(flow, moments[-2][0].site if len(moments) > 1 else wrap, now.site)
    built = flow.sources.on_line(now.optimizer)
    settings = [each for call in built[:1] for each in operands(call) if "param" not in ast.unparse(each)]
    reasons, others = _writes(flow, reached, (node for node in reached if _changes_settings(node)))
    if use := rank_use(flow, *settings):
        reasons.append(_Lead(use, f"`{syntax.text(use)}` goes into them"))
    return _judged("settings", "The optimizer's settings differ by rank", reasons, others)


def _of_writes(flow: Flow, what: What, lead: str, reached: Reached, writers: Iterable[Site | None]) -> Difference:
    """`writers` wrote the tensor last. An earlier write may be the cause, so every write that was reached is judged."""
    statements = dict.fromkeys(filter(None, map(flow.sources.statement, writers)))
    seen = [each.value if isinstance(each, ast.Expr) else each for each in statements if each in reached]
    writes = list(dict.fromkeys([*seen, *(node for node in reached if _writes_weights(flow, node))]))
    reasons, others = _writes(flow, reached, writes)
    if len(reasons) > 1:
        of_seen, _ = _writes(flow, reached, seen)
        reasons = of_seen or reasons
    elif not reasons and len(seen) == 1 and len(set(map(syntax.statement_of, writes))) == 1:
        reasons = [_Lead(seen[0], f"`{syntax.text(seen[0])}` writes other numbers on each rank")]
    return _judged(what, lead, reasons, others)


def _judged(what: What, lead: str, reasons: Sequence[_Lead], others: list[ast.AST]) -> Difference:
    if cause := syntax.only_line(each.node for each in reasons):
        return Difference(f"{lead}: {reasons[0].why}", cause, what=what)
    listed = reasons or [_Lead(node, "this runs then") for node in others]
    return Difference(lead, None, [syntax.where(*each) for each in listed[: syntax.MAX_LISTED]], what)


def _writes(flow: Flow, reached: Reached, writes: Iterable[ast.AST]) -> tuple[list[_Lead], list[ast.AST]]:
    """The writes that can come out differently on each rank, each with its line and reason, and then the others."""
    reasons, others = [], []
    for write in writes:
        calls, shown = [write], f"`{syntax.text(write)}`"
        while caller := reached.get(calls[-1]):
            calls.append(caller)
        given = [write.value] if isinstance(write, ast.Assign | ast.AugAssign) else [*getattr(write, "args", ())]
        if test := next(filter(None, (_dividing_test(flow, call) for call in calls)), None):
            reasons.append(_Lead(test, f"{shown} runs only where `{syntax.text(test.test)}` lets it"))
        elif syntax.called(write) == "step" and given and dependence(flow, given[0]) == "data":
            reasons.append(_Lead(write, f"{shown} is given a value of each rank's own"))
        elif _draws(flow, write, given):
            reasons.append(_Lead(write, f"{shown} rests on random numbers"))
        elif rank_use(flow, *(each for each in given if not _is_weight(flow, each))):
            reasons.append(_Lead(write, f"{shown} depends on the rank"))
        else:
            others.append(write)
    return reasons, others


def _dividing_test(flow: Flow, node: ast.AST) -> ast.If | None:
    """The innermost test that can keep some ranks from a node, and not others."""
    tests = (each for each in tests_before(node) if "is not None" not in ast.unparse(each.test))
    return next((test for test in tests if dependence(flow, test.test) in ("rank", "data")), None)


def _draws(flow: Flow, write: ast.AST, given: list[ast.expr]) -> bool:
    if syntax.called(write) == "apply":  # it is given a function
        functions = (node for each in given for node in flow.sources.named(syntax.word(each)))
        nodes: Iterable[ast.AST] = (node for each in functions for node in ast.walk(each))
    else:
        nodes = (write, *flow.upstream(*given, through=lambda node: syntax.word(node) not in _OF_WEIGHTS))
    return any(syntax.called(node).startswith(_DRAWS) for node in nodes)


def _writes_weights(flow: Flow, node: ast.AST) -> bool:
    if isinstance(node, ast.Assign):
        return any(syntax.word(target) in ("data", "grad") for target in node.targets)
    name = syntax.called(node)
    if name in _WHOLE_MODEL:  # an autograd Function has an `apply` too, whose result is used
        is_of_model = not any(word in ast.unparse(node).partition("(")[0] for word in ("opt", "sched", "scaler"))
        return is_of_model and (name != "apply" or isinstance(syntax.parent(node), ast.Expr))
    written = overwritten(node)
    return written is not None and name != "requires_grad_" and _is_weight(flow, written)


def _is_weight(flow: Flow, node: ast.AST) -> bool:
    def passes_on(each: ast.AST) -> bool:
        is_lookup = isinstance(each, ast.Name | ast.Attribute | ast.Subscript | ast.ListComp)
        return is_lookup or syntax.called(each) in ("zip", "enumerate", "list", "values", "items")

    named = syntax.variable_at(node, node.id) if isinstance(node, ast.Name) else node
    return any(syntax.word(each) in _OF_WEIGHTS for each in flow.upstream(named, through=passes_on))


def _changes_settings(node: ast.AST) -> bool:
    targets = [node.target] if isinstance(node, ast.AugAssign) else getattr(node, "targets", ())
    return syntax.called(node) == "step" or any(
        syntax.literal(getattr(each, "slice", None)) == "lr" for each in targets
    )
