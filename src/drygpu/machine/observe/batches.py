"""Checksums of what a rank trains on, over its first steps: the inputs of DDP, and the gradients that it reduces."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from drygpu.machine import core, values
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import fingerprint, loaders
from drygpu.protocol import observations as seen
from drygpu.protocol.site import CallStack

_STEPS = 16  # ranks that get the same data do so from the start, and each checksum costs time

_steps: collections.Counter[object] = collections.Counter()


def forget() -> None:
    _steps.clear()


def see_inputs(model: object, members: tuple[int, ...], inputs: Any) -> None:
    if _steps[model] >= _STEPS:
        return
    _steps[model] += 1
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    sums = tuple(fingerprint.of(tensor) for tensor in tensors)
    origin = core.origin(tensors[0]) if tensors and sums[0] is not None else None
    site = Stack().site(values=False)
    link.current().note(seen.Inputs((model, _steps[model]), members, sums, site, _loader_site(), origin))


def see_collective(call: str, inputs: Sequence[torch.Tensor], members: tuple[int, ...], stack: Stack) -> None:
    """Equal gradients prove that ranks train on the same data. Under FSDP they are the only evidence of it."""
    if call not in ("all_reduce", "reduce_scatter") or len(members) < 2 or _steps[members] >= _STEPS or not inputs:
        return
    by_ddp = call == "all_reduce" and stack.via.endswith("backward") and not stack.from_python
    by_ddp = by_ddp and not stack.passes_through("/torch/distributed/")
    if by_ddp or (call == "reduce_scatter" and stack.passes_through("/torch/distributed/fsdp/")):
        gradient = inputs[-1]
        # DDP also reduces its map of used parameters, which holds integers. Gradients of zero are equal anyway.
        if gradient.is_floating_point() and values.real(gradient) is not None and gradient.any():
            _steps[members] += 1
            sums, site = (fingerprint.of(gradient),), stack.site(values=False)
            link.current().note(seen.Gradients((members, _steps[members]), members, sums, site, _loader_site(), by_ddp))


def _loader_site() -> CallStack | None:
    return loaders.latest.site if loaders.latest else None
