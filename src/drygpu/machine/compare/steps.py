"""Writes down each step of an optimizer: the gradients, the settings and the weights."""

from __future__ import annotations

import dataclasses
import math
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import backward, optimizer_step, patch
from drygpu.machine.compare import batches, samples, start, tensors, trace
from drygpu.machine.compare.tensors import Tracked
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import history
from drygpu.protocol import records, training
from drygpu.protocol.site import CallStack, Site
from drygpu.protocol.training import Differentiated, Parts, Step

_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "betas", "eps", "alpha")
# Reading costs time, so what only helps to find a cause is read in a model's first steps, or if it is small.
_CLOSELY_WATCHED, _SMALL_MODEL, _CLOSELY_WATCHED_IF_SMALL = 1, 1_000_000, 32
_SELDOM = 16  # after those, the tensors that the optimizer does not change are read once in so many steps
_RATE = struct.Struct("d")


@dataclasses.dataclass
class _Gathered:
    """What has happened since the last step."""

    backward: CallStack = dataclasses.field(default_factory=CallStack)
    backwards: int = 0
    loss: float = 0.0
    after_backward: dict[int, Parts] = dataclasses.field(default_factory=dict)  # by the id of the inventory
    clipped: Site | None = None
    unclipped: dict[int, Parts] = dataclasses.field(default_factory=dict)
    zeroed: Site | None = None  # since the latest backward pass
    stepped: set[int] = dataclasses.field(default_factory=set)  # the ids of the optimizers, since then too


@dataclasses.dataclass
class _Stepping:
    optimizer: int  # its id
    step: Step | None = None
    own_rates: list[Any] = dataclasses.field(default_factory=list)  # to be put back


step_listeners: list[Callable[[], None]] = []  # called after each step that was written down
_now = _Gathered()
_count = 0
_stepping: _Stepping | None = None


def install() -> None:
    backward.before.listeners.append(_before_backward)
    backward.after.listeners.append(_after_backward)
    for owner in (nn.utils, nn.utils.clip_grad):
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patch.observe(owner, name, before=_clipping)
    patch.when_imported(
        "torch.distributed.fsdp",
        lambda module: patch.observe(module.FullyShardedDataParallel, "clip_grad_norm_", before=_clipping),
    )
    for owner in (torch.optim.Optimizer, nn.Module):
        patch.observe(owner, "zero_grad", before=_zeroing)
    optimizer_step.before.listeners.append(_before_step)
    optimizer_step.after_closure.listeners.append(_gradients_ready)
    optimizer_step.after.listeners.append(_after_step)


def is_past_backward() -> bool:
    """Whether the gradients of this step are being made, or have been."""
    return backward.is_running() or (bool(_now.backwards) and not samples.is_in_forward)


def _before_backward(roots: Sequence[Any]) -> None:
    if not backward.is_running():
        batches.mark_training()
        samples.end_forward(sys._getframe())
        if _now.zeroed:
            trace.add_clue("zeroed", _now.zeroed)
        if _now.clipped:
            trace.add_clue("clipped early", _now.clipped)
        trace.remark(Differentiated())
        _now.loss += _number(roots[0] if roots else None)
        _now.backwards, _now.zeroed, _now.stepped = _now.backwards + 1, None, set()


def _number(root: Any) -> float:
    with tensors.reading():
        shard = tensors.local(root) if isinstance(root, torch.Tensor) and root.numel() == 1 else None
        return float(shard.values.real) if shard else 0.0


def _after_backward() -> None:
    if not backward.is_running():
        _now.backward = Stack().site(values=False)
        _now.after_backward = _all_gradients() if _is_closely_watched() else {}


def _is_closely_watched() -> bool:
    if _count >= _CLOSELY_WATCHED_IF_SMALL:
        return False
    sizes = (sum(math.prod(each.shape) for each in found) for found in start.tracked.values())
    return _count < _CLOSELY_WATCHED or max(sizes, default=0) < _SMALL_MODEL


def _zeroing(caller: FrameType, *arguments: Any, **named: Any) -> None:
    if _now.backwards:
        _now.zeroed = history.user_site(caller)


def _clipping(caller: FrameType, *arguments: Any, **named: Any) -> None:
    if _now.clipped is None:
        _now.clipped, _now.unclipped = history.user_site(caller), _all_gradients()


def _all_gradients() -> dict[int, Parts]:
    inventories = {id(each): each for each in start.tracked.values()}
    return {key: _parts((each for each in found if each.role == "trained"), True) for key, found in inventories.items()}


def _parts(found: Iterable[Tracked], gradient: bool = False, scale: float = 1.0) -> Parts:
    with tensors.reading():
        return {each.name: part for each in found if (part := each.part(gradient=gradient, scale=scale))}


def _before_step(optimizer: Any, closure: object) -> None:
    global _stepping
    if not optimizer_step.is_nested():
        _stepping = _Stepping(id(optimizer))
        if not callable(closure):
            _gradients_ready(optimizer)


def _gradients_ready(optimizer: Any) -> None:
    if _stepping is None or _stepping.optimizer != id(optimizer):
        return
    if _stepping.step:  # a line search calls its closure many times
        return
    with records.guard("recording a step"):
        start.begin(may_change=False)
        start.save_texts()
        own_rate = _follow_rate(optimizer, _stepping)
        _stepping.step = _describe(optimizer, own_rate)


def _follow_rate(optimizer: Any, stepping: _Stepping) -> float | None:
    """A program may suit its learning rate to its batch, so a baseline with a larger batch takes the first run's."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    own = max((float(rate) for rate in rates if rate is not None), default=0.0)
    with open(training.path_of(trace.folder, "rates", trace.rank()), "ab") as file:
        place = file.tell()
        file.write(_RATE.pack(own))
    theirs = training.path_of(trace.plan.follows or "", "rates")
    if not batches.is_enlarged or None in rates or not os.path.exists(theirs) or os.path.getsize(theirs) <= place:
        return None
    with open(theirs, "rb") as file:
        file.seek(place)
        (wanted,) = _RATE.unpack(file.read(_RATE.size))
    if wanted != own:
        stepping.own_rates = rates
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * (wanted / own) if own else group["lr"] + wanted
    return own


def _describe(optimizer: Any, own_rate: float | None) -> Step:
    found = start.tracked.get(optimizer, [])
    groups = {id(each): numbers for numbers, group in _groups(optimizer) for each in group}
    held = [each for each in found if id(each.holder()) in groups]
    for dtype in {parameter.dtype for parameter in optimizer_step.parameters_of(optimizer)}:
        samples.note_dtype(dtype)
    scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales the gradients itself
    with tensors.reading():
        scale = 1.0 if scale is None else tensors.on_host(scale).item()  # type: ignore[union-attr]
    names = {each.name for each in held}
    after_backward, unclipped = (
        {name: part for name, part in gradients.get(id(found), {}).items() if name in names}
        for gradients in (_now.after_backward, _now.unclipped)
    )
    continues = bool(_now.stepped) and id(optimizer) not in _now.stepped
    clues, trace.clues = trace.clues, []
    return Step(
        site=Stack().site(values=False),
        built=history.made_at(optimizer),
        is_adaptive=not isinstance(optimizer, torch.optim.SGD),
        continues=continues,
        rounding=samples.rounding,
        samples=samples.take(),
        backward=_now.backward,
        backwards=_now.backwards,
        loss=_now.loss,
        after_backward=after_backward,
        clipped=_now.clipped,
        unclipped=unclipped,
        gradients=_parts(held, True, scale),
        settings={each.name: groups[id(each.holder())] for each in held},
        own_rate=own_rate,
        before=_parts(found) if not continues and (_count < _CLOSELY_WATCHED_IF_SMALL or not _count % _SELDOM) else {},
        after={},
        clues=clues,
    )


def _groups(optimizer: Any) -> Iterator[tuple[dict[str, float], list[torch.Tensor]]]:
    for group in optimizer.param_groups:
        numbers = {}
        for name in (each for each in _SETTINGS if group.get(each) is not None):
            values = group[name] if isinstance(group[name], tuple | list) else [group[name]]
            for place, value in enumerate(values):
                if value is not None:
                    numbers[f"{name}[{place}]" if len(values) > 1 else name] = float(value)
        yield numbers, group["params"]


def _after_step(optimizer: Any) -> None:
    global _now, _count, _stepping
    if _stepping is None or optimizer_step.is_nested():
        return
    stepping, _stepping = _stepping, None
    for group, rate in zip(optimizer.param_groups, stepping.own_rates, strict=False):
        group["lr"] = rate
    if (step := stepping.step) is None:
        return
    held = (each for each in start.tracked.get(optimizer, []) if each.name in step.settings)
    trace.write(step._replace(after=_parts(held)))
    _count += not step.continues
    # Another optimizer may step on the same gradients.
    _now = _Gathered(_now.backward, stepped={id(optimizer), *(_now.stepped if step.continues else ())})
    for listener in step_listeners:
        listener()
