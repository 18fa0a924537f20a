"""A tensor as plain facts."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from drygpu.machine import core

# What unusual tensors (sparse, nested, lazy, empty or of a subclass) raise when they have no answer.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    facts: dict[str, Any] = {"sort": "tensor", "type": type(tensor).__name__}
    # When a question is refused, the earlier answers stand.
    with torch._C.DisableTorchFunction(), contextlib.suppress(*_REFUSALS):
        facts["device"] = str(tensor.device)
        facts["dtype"] = str(tensor.dtype).removeprefix("torch.")
        facts["parameter"] = isinstance(tensor, torch.nn.Parameter)
        facts["grad_fn"] = tensor.grad_fn and type(tensor.grad_fn).__name__
        facts["shape"] = [int(size) for size in tensor.shape]
        if storage := torch._C._storage_address(tensor):
            facts["storage"] = storage
        if site := core.origin(tensor):
            span = (site.line, site.column, site.end_line, site.end_column)
            facts["origin"] = [site.file, site.line] if None in span else [site.file, *span]
    return facts


def value_range(tensor: torch.Tensor) -> dict[str, Any]:
    """The extremes of a tensor, and its smallest value besides the one that losses ignore."""
    with torch._C.DisableTorchFunction(), contextlib.suppress(*_REFUSALS):
        values = core.host_view(tensor) if tensor.is_cuda else tensor.detach()
        if values.is_floating_point():
            return {"low": values.min().item(), "high": values.max().item()}
        counted = values[values != -100]
        return {"low": counted.min().item(), "high": counted.max().item()}
    return {}


def gpu_bytes(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction(), contextlib.suppress(*_REFUSALS):
        return tensor.numel() * tensor.element_size() if tensor.is_cuda else 0
    return 0


def graph_nodes(tensor: torch.Tensor, limit: int) -> int:
    """The size of a tensor's autograd graph, up to a limit."""
    with torch._C.DisableTorchFunction():
        pending = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(pending)
    while pending and len(seen) < limit:
        fresh = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= fresh
        pending += fresh
    return len(seen)


def holds_graph(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.grad_fn is not None
