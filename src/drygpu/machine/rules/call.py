"""One call of an operator, as the rules see it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from drygpu.machine.rules import schema


class Refusal(NamedTuple):
    """An error for the core to raise. csrc/python.cpp reads the fields in this order."""

    kind: str  # the name of the exception's class
    message: str


def refusal(message: str, kind: str = "RuntimeError") -> Refusal:
    return Refusal(kind, message)


def require(condition: object, message: str) -> None:
    """As TORCH_CHECK, for Python code that stands in for a compiled function."""
    if not condition:
        raise RuntimeError(message)


class Operand(NamedTuple):
    name: str
    tensor: torch.Tensor
    written: bool
    is_out: bool
    keyword: bool


def family(name: str) -> str:
    """The name that tables use for all variants of an operator: "add" for "add_.Tensor" and "add.out"."""
    base = name.removeprefix("aten::").partition(".")[0]
    if base.startswith("__"):
        return base.replace("__i", "__")
    return base.removesuffix("_")


@functools.cache
def _dtype_of(number: int) -> torch.dtype:
    """The dispatcher passes a dtype as its number."""
    return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype


class Call:
    def __init__(self, op: str, values: Sequence[Any]) -> None:
        self.op = op
        self.name = op.removeprefix("aten::")
        self.family = family(op)
        self.arguments: dict[str, Any] = {}
        self.operands: list[Operand] = []
        for argument, value in zip(schema.schema_of(op).arguments, values, strict=True):
            is_dtype = type(value) is int and argument.name.endswith("dtype")
            self.arguments[argument.name] = _dtype_of(value) if is_dtype else value
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, torch.Tensor):
                    self.operands.append(
                        Operand(argument.name, item, argument.is_write, argument.is_out, argument.kwarg_only)
                    )

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def dtype(self) -> torch.dtype | None:
        return self.operands[0].tensor.dtype if self.operands else None
