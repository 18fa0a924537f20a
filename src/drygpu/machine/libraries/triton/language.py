"""Runs a `@triton.jit` function as Python, with the meaning that Triton's compiler gives to Python's own constructs.

Left to Python, `and`, `not`, `min` and `max` would treat a block as one truth value, and numbers would divide and
overflow as Python's do.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton.language.extra import cuda, libdevice  # type: ignore
from triton.runtime import interpreter  # type: ignore

from drygpu.machine.libraries.triton import numerics

_ABSENT = object()
_semantic = interpreter.interpreter_semantic
_functions: dict[int, Callable[..., Any]] = {}  # those of the running launch, by the id of their JITFunction


@dataclasses.dataclass
class _Change:
    owner: Any
    name: str
    compiled: Any
    interpreted: Any


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Inside this block, `triton.language` computes and jit functions can be called. Outside, it builds Triton's IR."""
    for change in _changes():
        setattr(change.owner, change.name, change.interpreted)
    try:
        yield
    finally:
        _functions.clear()
        _undo(_changes())


def _undo(changes: list[_Change]) -> None:
    for change in changes:
        if change.compiled is _ABSENT:
            delattr(change.owner, change.name)
        else:
            setattr(change.owner, change.name, change.compiled)


@functools.cache
def _changes() -> list[_Change]:
    """The changes that Triton's interpreter makes to `triton.language`, and those that it should make and does not."""
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base, triton.JITFunction]
    extras = [cuda, cuda.libdevice]
    before = [(owner, dict(vars(owner))) for owner in (*owners, *extras, libdevice)]
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for module in extras:
        for name, builtin in inspect.getmembers(module, tl.core.is_builtin):
            setattr(module, name, _with_semantic(builtin))
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):  # empty functions, which each backend fills
        if hasattr(cuda.libdevice, name):
            setattr(libdevice, name, getattr(cuda.libdevice, name))
    tl.range = tl.core.range = _range
    tl.static_print = tl.core.static_print = lambda *values, **options: None  # it has printed while compiling
    triton.JITFunction.__call__ = _call
    triton.JITFunction.__get__ = _as_method
    changes = [
        _Change(owner, name, old.get(name, _ABSENT), value)
        for owner, old in before
        for name, value in vars(owner).items()
        if old.get(name, _ABSENT) is not value
    ]
    _undo(changes)
    return changes


@functools.cache
def _by_identity() -> dict[int, Any]:
    """The interpreted form of each name that a module may have imported from the language."""
    return {id(change.compiled): change.interpreted for change in _changes() if inspect.ismodule(change.owner)}


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: builtin(*args, **{**options, "_semantic": _semantic})


def _as_method(function: Any, instance: Any, owner: Any = None) -> Any:
    return functools.partial(function, instance) if isinstance(instance, tl.core.base_value) else function


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(function) not in _functions:
        code = _rewritten(function.src, function.fn.__code__.co_filename, function.fn.__code__.co_firstlineno)
        outer, known = function.get_capture_scope(), _by_identity()
        scope = {name: known.get(id(outer[name]), outer[name]) for name in _names(code) if name in outer}
        _functions[id(function)] = types.FunctionType(code, _BUILTINS | scope, argdefs=function.fn.__defaults__)
    return _functions[id(function)](*args, **kwargs)


@functools.cache
def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


@functools.cache
def _rewritten(source: str, file: str, line: int) -> types.CodeType:
    tree = ast.increment_lineno(ast.fix_missing_locations(_Rewriter().visit(ast.parse(source))), line)
    module = compile(tree, f"<interpreted {file}>", "exec")
    return next(code for code in module.co_consts if inspect.iscode(code) and code.co_name == tree.body[0].name)


def _calling(helper: Callable[..., Any], *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"_drygpu{helper.__name__}", ast.Load()), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        is_constant = isinstance(node, ast.AnnAssign) and "constexpr" in ast.unparse(node.annotation)
        if node.value is not None and not is_constant:
            node.value = _calling(_assigned, node.value)
        return node

    visit_AnnAssign = visit_Assign

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _calling(_joined, ast.Constant(isinstance(node.op, ast.Or)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _calling(_negated, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _calling(_value_of, node.value) if node.attr == "value" and isinstance(node.ctx, ast.Load) else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()  # the compiler leaves assertions out, except in its debug mode


def _assigned(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    return _semantic.to_tensor(value, False)


def _joined(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """`and` or `or`. Only a constant can end the evaluation early."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    return functools.reduce(_semantic.logical_or if is_or else _semantic.logical_and, tensors) if tensors else value


def _negated(value: Any) -> Any:
    return _semantic.not_(value) if isinstance(value, tl.tensor) else not value


def _value_of(constant: Any) -> Any:
    """Constants are plain Python values here, and `tl.constexpr` objects in the compiler."""
    return getattr(constant, "value", constant)


def _extreme(of_numbers: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        has_tensor = any(isinstance(value, tl.tensor) for value in values)
        return functools.reduce(getattr(tl, name), values) if has_tensor else of_numbers(*values)

    return extreme


def _range(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> Iterator[Any]:
    given = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [_semantic.to_tensor(bound) for bound in (*given, 1 if step is None else step)]
    dtype = functools.reduce(_semantic.integer_promote_impl, [bound.dtype for bound in bounds])
    return (numerics.scalar(index, dtype) for index in range(*(bound.handle.data.item() for bound in bounds)))


_BUILTINS: dict[str, Any] = {
    "range": _range,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    **{f"_drygpu{helper.__name__}": helper for helper in (_assigned, _joined, _negated, _value_of)},
}
