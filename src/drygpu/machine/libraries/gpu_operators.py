"""Turns a function on CPU tensors into an operator of the virtual GPUs, in the place of a package's CUDA kernel.

The core then treats it as any other kernel: only its results count as GPU memory, it is ordered on the current stream,
and CUDA graphs record it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from drygpu.machine import core, routing
from drygpu.machine.cuda.compiled import nothing
from drygpu.machine.rules import judge
from drygpu.machine.rules.rule import Rule, names

_library = core.library("drygpu", "FRAGMENT")


def define(
    schema: str, compute: Callable[..., Any], shapes: Callable[..., Any] = nothing, *, is_random: bool = False
) -> Any:
    """Return the new operator. If it has results, `shapes` makes empty ones from the same arguments, for tracing."""
    name = _library.define(schema, tags=(torch.Tag.nondeterministic_seeded,) if is_random else ())
    _library.impl(name, core.callback(compute), "CompositeExplicitAutograd")
    torch.library.register_fake(f"drygpu::{name}", shapes, lib=_library)
    use_cpu_kernel(f"drygpu::{name}")
    return getattr(torch.ops.drygpu, name).default


def use_cpu_kernel(op: str, cpu_arguments: str = "") -> None:
    """Run an operator's CPU kernel for GPU tensors. The arguments in `cpu_arguments` may be CPU tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
        routing.route(op, "", Rule(cpu_arguments=names(cpu_arguments)))


def misplaced(error: Exception, kernel: str, operands: Mapping[str, Any]) -> Exception:
    """Give the diagnosis the tensors behind a package's own error about devices, and return that error."""
    tensors = [(name, value) for name, value in operands.items() if isinstance(value, torch.Tensor)]
    judge.announce(core.OperatorError(kernel, str(error), tensors, "device"))
    return error


def require_gpu(kernel: str, complaint: str, operands: Mapping[str, torch.Tensor | None]) -> None:
    """Refuse a CPU tensor in the package's own words, where `{}` stands for the tensor's name."""
    for name, tensor in operands.items():
        if tensor is not None and not tensor.is_cuda:
            error = RuntimeError(f"{complaint.format(name)}: it is on {tensor.device}, but expected a GPU")
            raise misplaced(error, kernel, operands)
