"""How source code makes tensors and moves them."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from drygpu.diagnose.failure import Value
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow, walk
from drygpu.idioms import FACTORIES

_BORROWING = ("from_numpy", "frombuffer")  # these use the memory that they are given, so they take no device
_TYPED = re.compile(r"(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool|)Tensor")
_DTYPE = re.compile(r"(torch\.(b?float|u?int|long|half|double|bool|short|complex)\d*|.*dtype)")
_NOT_TENSORS = ("size", "dim", "numel", "item", "tolist", "numpy", "len", "range", "int", "isinstance", "shape", "ndim")


def is_factory(node: ast.AST) -> bool:
    """A call that makes a tensor out of no other tensor."""
    name, meaning = syntax.called(node), syntax.imported(getattr(node, "func", None))
    if _TYPED.fullmatch(name) and not meaning:
        return syntax.receiver(node) is None  # `Tensor = torch.cuda.FloatTensor if gpu else torch.FloatTensor`
    return meaning.startswith("torch.") and (name in FACTORIES or name in _BORROWING or bool(_TYPED.fullmatch(name)))


def always_allocates(node: ast.AST) -> bool:
    """A factory that never hands on the memory that it is given."""
    return is_factory(node) and syntax.called(node) in FACTORIES - {"as_tensor", "asarray", "sparse_coo_tensor"}


def is_no_tensor(node: ast.AST) -> bool:
    """An expression whose value has no device, wherever its operands are."""
    name = node.attr if isinstance(node, ast.Attribute) else syntax.called(node)
    numpy = isinstance(node, ast.Call) and syntax.imported(node.func).startswith(("numpy.", "math."))
    return (
        numpy or name in ("device", "dtype") or (name in _NOT_TENSORS and not (name == "int" and syntax.receiver(node)))
    )


def device_argument(node: ast.AST, flow: Flow) -> ast.expr | None:
    """The expression that names the device in `x.to(d)`, `x.cuda(d)`, `x.type_as(y)` or `f(device=d)`."""
    if not isinstance(node, ast.Call):
        return None
    if given := syntax.keyword(node, "device"):
        return given
    if syntax.called(node) not in ("to", "cuda", "type_as") or not syntax.receiver(node) or not node.args:
        return None
    value = flow.value(node.args[0])
    is_dtype = (
        value.type == "dtype" if value else _DTYPE.fullmatch(syntax.imported(node.args[0]) or syntax.word(node.args[0]))
    )
    return None if is_dtype else node.args[0]


def is_move(node: ast.AST, flow: Flow) -> bool:
    name = syntax.called(node) if syntax.receiver(node) else ""
    if name == "type" and isinstance(node, ast.Call) and node.args:
        return _tensor_type(node.args[0], flow) is not None
    return name in ("cuda", "cpu") or (name in ("to", "type_as") and device_argument(node, flow) is not None)


def destination(node: ast.AST, flow: Flow) -> str | None:
    """Where a move or a factory puts its result: "cpu", "cuda:1", "cuda" for the current GPU, or None if unknown."""
    name, argument = syntax.called(node), device_argument(node, flow)
    if argument is not None:
        return _device_named(argument, flow) or ("gpu" if name == "cuda" else None)
    if name == "type" and isinstance(node, ast.Call) and node.args:
        return _tensor_type(node.args[0], flow)
    if isinstance(node, ast.Call) and _TYPED.fullmatch(name):
        return _tensor_type(node.func, flow)
    return name if name in ("cuda", "cpu") else None


def _device_named(node: ast.AST, flow: Flow) -> str | None:
    def device_of(value: Value) -> str | None:
        if value.is_tensor:
            return value.device
        return f"cuda:{value.value}" if value.type == "int" else value.value if isinstance(value.value, str) else None

    found = {device_of(value) if value else None for value in _possible_values(node, flow)}
    return found.pop() if len(found) == 1 else None


def is_none(node: ast.AST | None, flow: Flow) -> bool:
    return {value and value.is_none for value in _possible_values(node, flow)} == {True}


def _possible_values(argument: ast.AST | None, flow: Flow) -> list[Value | None]:
    """What a device argument may have been, looking through variables and `torch.device`. None stands for unknown."""

    def step(node: ast.AST) -> Sequence[ast.AST]:
        if isinstance(node, ast.Call) and syntax.called(node) == "device" and len(node.args) == 1:
            return node.args
        return flow.inputs(node) if isinstance(node, ast.Name) and not flow.value(node) else []

    return [flow.value(node) for node in walk([argument], step) if not step(node)]


def _tensor_type(node: ast.AST, flow: Flow) -> str | None:
    """`torch.FloatTensor` means the CPU and `torch.cuda.FloatTensor` the current GPU, under any alias."""
    for each in flow.upstream(node, through=lambda each: isinstance(each, ast.Name | ast.IfExp)):
        if match := re.fullmatch(r"torch\.(cuda\.)?\w*Tensor", str(syntax.literal(each) or syntax.imported(each))):
            return "cuda" if match[1] else "cpu"
    return None


def may_be(destination: str | None, device: str) -> bool:
    """Whether something sent to `destination` can have arrived on `device`."""
    return destination in (None, device) or (destination in ("cuda", "gpu") and device.startswith("cuda"))
