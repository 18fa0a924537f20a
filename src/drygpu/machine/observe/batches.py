"""Checksums of what a rank trains on, over its first steps: the inputs of DDP, and the gradients that it reduces."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from drygpu.machine import core
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import fingerprint, loaders
from drygpu.protocol import wire

_STEPS = 16

_seen: collections.Counter[object] = collections.Counter()


def forget() -> None:
    _seen.clear()


def see_inputs(model: object, members: tuple[int, ...], inputs: Any) -> None:
    if _seen[model] >= _STEPS:
        return
    _seen[model] += 1
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    sums = tuple(fingerprint.of(tensor, whole=True) for tensor in tensors)
    origin = core.origin(tensors[0]) if tensors and sums[0] is not None else None
    facts = (members, sums, Stack().site(values=False), origin and tuple(origin), _loader_site())
    link.current().send(wire.Note("inputs", (model, _seen[model]), facts))


def see_collective(call: str, inputs: Sequence[torch.Tensor], members: tuple[int, ...], stack: Stack) -> None:
    """Equal gradients show what equal inputs only suggest, and FSDP's inputs cannot be seen at all."""
    if call not in ("all_reduce", "reduce_scatter") or len(members) < 2 or _seen[members] >= _STEPS or not inputs:
        return
    by_ddp = call == "all_reduce" and stack.via.endswith("backward") and not stack.from_python
    by_ddp = by_ddp and not stack.passes_through("/torch/distributed/")
    if by_ddp or (call == "reduce_scatter" and stack.passes_through("/torch/distributed/fsdp/")):
        gradient = inputs[-1]
        if gradient.is_floating_point() and gradient.any():  # DDP's map of used parameters is neither
            _seen[members] += 1
            facts = (members, fingerprint.of(gradient, whole=True), stack.site(values=False), by_ddp, _loader_site())
            link.current().send(wire.Note("gradients", (members, _seen[members]), facts))


def _loader_site() -> wire.Site | None:
    return loaders.latest.site if loaders.latest else None
