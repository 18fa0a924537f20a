"""A tensor as plain facts."""

from __future__ import annotations

import contextlib

import torch

from drygpu.machine import core, values
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Thing

# What unusual tensors (sparse, nested, lazy, empty or of a subclass) raise when they have no answer.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


def describe(tensor: torch.Tensor) -> Thing:
    facts = Thing("tensor", type(tensor).__name__)
    # When a question is refused, the earlier answers stand.
    with torch._C.DisableTorchFunction(), contextlib.suppress(*_REFUSALS):
        facts.device = str(tensor.device)
        facts.dtype = str(tensor.dtype).removeprefix("torch.")
        facts.parameter = isinstance(tensor, torch.nn.Parameter)
        facts.grad_fn = type(tensor.grad_fn).__name__ if tensor.grad_fn else ""
        facts.shape = [int(size) for size in tensor.shape]
        facts.storage = torch._C._storage_address(tensor) or None
        site = core.origin(tensor)
        facts.origin = Site(site.file, site.line) if site and None in site else site
    return facts


def extremes(tensor: torch.Tensor) -> tuple[float, float] | None:
    """The lowest and the highest value, leaving out the label that losses ignore."""
    with torch._C.DisableTorchFunction(), contextlib.suppress(*_REFUSALS):
        if (known := values.real(tensor)) is not None:
            counted = known if known.is_floating_point() else known[known != -100]
            return counted.min().item(), counted.max().item()
    return None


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
