"""Whether an expression can differ from rank to rank, and why."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.idioms import AGREEING_COLLECTIVES, COMPARISONS, GLOBAL_RANK_NAMES, OTHER_RANK_NAMES, RANK_VARIABLES

Dependence = Literal["rank", "data", "agreed", "none"]

_MAX_DEPTH = 12  # ends a name that is computed from itself

_GLOBAL_RANK, _OTHER_RANK = re.compile(GLOBAL_RANK_NAMES, re.I), re.compile(OTHER_RANK_NAMES, re.I)
# Calls whose result depends only on their arguments.
_TRANSPARENT = {"int", "bool", "str", "float", "len", "min", "max", "abs", "range", "enumerate", "list", "tuple", "set"}
_TRANSPARENT |= {"divmod", "get", "getenv", "getattr", "sorted", "ceil", "floor", "tqdm", "trange", "round", "index"}
# Calls whose result is the same on every rank.
_CONSTANT = {"get_world_size", "is_initialized", "is_available", "device_count", "parse_args", "isinstance", "hasattr"}
# Calls that are meant to be given the rank.
_HARMLESS = {"manual_seed", "seed", "default_rng", "Random", "RandomState", "DistributedSampler"}
_HARMLESS |= {"device", "set_device", "DistributedDataParallel"}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **COMPARISONS,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
}


def is_global_rank(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return RANK_VARIABLES.get(node.value) == "global"
    return bool(_GLOBAL_RANK.fullmatch(syntax.word(node)))


def is_rank(flow: Flow, node: ast.AST) -> bool:
    """Whether a node is a rank: it has one of the usual names, or is the index that mp.spawn passes."""
    if isinstance(node, ast.Constant):
        return node.value in RANK_VARIABLES
    if is_global_rank(node) or _OTHER_RANK.fullmatch(syntax.word(node)):
        return True
    if not isinstance(node, ast.Name):
        return False
    functions = (above for above in syntax.ancestors(node) if isinstance(above, ast.FunctionDef))
    spawned = (each for each in functions if [first.arg for first in each.args.args[:1]] == [node.id])
    return any(supplied for function in spawned for _, supplied in flow.launches(function))


def dependence(flow: Flow, test: ast.AST) -> Dependence:
    """What a test depends on. It is "agreed" if that is data which a collective has made the same on every rank."""

    def is_opaque(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and syntax.called(node) not in _TRANSPARENT and not flow.callees(node)

    direct = list(
        flow.upstream(test, through=lambda node: not is_opaque(node) and not is_rank(flow, node), control=True)
    )
    data = [
        node for node in direct if is_opaque(node) and syntax.called(node) not in _CONSTANT and not is_rank(flow, node)
    ]
    ranked = any(is_rank(flow, node) for node in direct)
    if ranked and (not data or any(is_rank(flow, node) for node in ast.walk(test))):
        return "rank"
    if not data:
        return "none"
    reads = [name for node in (test, *data) for name in ast.walk(node) if isinstance(name, ast.Name)]
    is_agreed = any(syntax.start(call) < syntax.start(name) for name in reads for call in agreements(name))
    return "agreed" if is_agreed else "data"


def rank_use(flow: Flow, *roots: ast.AST) -> ast.AST | None:
    """The nearest expression upstream that computes with the rank, other than to pick a seed or a device."""

    def matters(node: ast.AST) -> bool:
        return syntax.called(node) not in _HARMLESS and not is_rank(flow, node)

    upstream = flow.upstream(*roots, through=matters, control=True)
    uses = (node for node in upstream if is_rank(flow, node) and not _names_a_device(node))
    nearest = next(uses, None)
    while nearest and (receivers := _handed_to(flow, nearest)):  # a line that only passes the rank on is innocent
        inside = next((use for use in uses if not receivers.isdisjoint(syntax.ancestors(use))), None)
        if inside is None:
            break
        nearest = inside
    return nearest


def _handed_to(flow: Flow, node: ast.AST) -> set[ast.AST]:
    """The user's functions and classes that get a value as an argument, just as it is."""
    call = syntax.parent(node)
    call = syntax.parent(call) if isinstance(call, ast.keyword) else call
    if not isinstance(call, ast.Call) or syntax.is_library(call.func):
        return set()
    return {*flow.sources.classes(syntax.called(call)), *flow.callees(call)}


def evaluate(flow: Flow, node: ast.AST, rank: int, seen: Mapping[str, str] | None = None, depth: int = 0) -> Any:
    """The value on one rank of an expression of the rank and constants. Raises ValueError for any other.

    `seen` has the numbers and lengths that the rank's frame held. A sequence of a known length is taken as a range.
    """

    def value(inner: ast.AST | None) -> Any:
        same_frame = inner is not None and syntax.scope_of(inner) is syntax.scope_of(node)
        return inner and evaluate(flow, inner, rank, seen if same_frame else None, depth + 1)

    if depth > _MAX_DEPTH:
        raise ValueError("too deep")
    if seen and isinstance(node, ast.Name | ast.Attribute):
        if (name := ast.unparse(node)) in seen:
            return int(seen[name])
        if f"len({name})" in seen:
            return range(int(seen[f"len({name})"]))
    if is_global_rank(node) and not isinstance(node, ast.Constant) and not getattr(node, "args", None):
        return rank
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [value(item) for item in node.elts]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return not value(node.operand)
    if isinstance(node, ast.BoolOp):
        return (all if isinstance(node.op, ast.And) else any)([value(item) for item in node.values])
    if isinstance(node, ast.Name) and len(given := flow.inputs(node)) == 1:
        targets = getattr(syntax.parent(given[0]), "targets", ())
        if any(isinstance(target, ast.Name) for target in targets):
            return value(given[0])
    try:
        if syntax.called(node) == "range" and isinstance(node, ast.Call):
            return range(*map(value, node.args))
        if syntax.called(node) in ("len", "enumerate", "tqdm", "list") and isinstance(node, ast.Call):
            return (len if syntax.called(node) == "len" else operator.itemgetter(slice(None)))(value(node.args[0]))
        if isinstance(node, ast.Slice):
            return slice(value(node.lower), value(node.upper), value(node.step))
        if isinstance(node, ast.Subscript):
            return value(node.value)[value(node.slice)]
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return _OPERATORS[type(node.ops[0])](value(node.left), value(node.comparators[0]))
    except (LookupError, TypeError, ZeroDivisionError) as error:
        raise ValueError("not arithmetic") from error
    raise ValueError("not a function of the rank alone")


def _names_a_device(node: ast.AST) -> bool:
    for above in (node, *syntax.ancestors(node)):
        holder = syntax.parent(above)
        if isinstance(holder, ast.keyword) and holder.arg in ("device", "device_ids", "seed"):
            return True
        if isinstance(above, ast.JoinedStr) and "cuda" in ast.unparse(above):
            return True
    return False


def agreements(name: ast.Name) -> list[ast.AST]:
    """The collectives of a variable's function that give it one value on all ranks."""
    calls = (node for node in syntax.within(syntax.scope_of(name)) if syntax.called(node) in AGREEING_COLLECTIVES)
    return [call for call in calls if getattr(syntax.argument(call, 0), "id", None) == name.id]
