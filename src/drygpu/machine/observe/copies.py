"""Checksums of the weights that several ranks should hold alike, taken before an optimizer's steps."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from drygpu.machine import core
from drygpu.machine.nccl import link, pending
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import fingerprint, history, layouts
from drygpu.machine.optimizer_step import parameters_of
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.protocol.site import CallStack, Site

_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")
_LARGE = 4 << 20  # bytes of weights, above which their checksums are a noticeable part of a step
_GLIMPSE = 4096  # the elements of a gradient that show whether it was averaged


@dataclass
class Watch:
    """One optimizer's parameters outside DDP."""

    steps: int = 0
    places: dict[seen.Model, dict[str, int]] = field(default_factory=dict)  # each one's place in the optimizer


_watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()
_models: collections.Counter[str] = collections.Counter()  # in each group: every member counts alike
_backward = CallStack()
_has_copies: bool | None = None  # whether any optimizer steps some. None before the first step


def forget() -> None:
    global _has_copies
    _has_copies = None
    _watches.clear()
    _models.clear()


def is_due(step: int, size: int = 0) -> bool:
    """Each of the first 32 steps, then ever more rarely. Weights of many bytes skip every other one after the sixth."""
    return not step % max(1 << max(step.bit_length() - 5, 0) * 2, 1 + (step > 6 and size > _LARGE))


def after_backward() -> None:
    global _backward
    if _has_copies is not False:
        _backward = Stack().site(values=False)


def before_step(optimizer: Any) -> None:
    global _has_copies
    watch = _watches.get(optimizer) or _watches.setdefault(optimizer, Watch())
    watch.steps += 1
    is_new = watch.steps == 1
    if is_new or (watch.places and is_due(watch.steps)):
        held = parameters_of(optimizer)
        if is_new:
            watch.places = _find(held)
            _has_copies = bool(_has_copies or watch.places)
        for model, places in watch.places.items():
            parameters = {name: held[place] for name, place in places.items() if place < len(held)}
            report(model, watch.steps, parameters, optimizer, _backward)


def report(
    model: seen.Model,
    moment: Hashable,
    parameters: Mapping[str, torch.Tensor],
    optimizer: Any,
    backward: CallStack,
    forwards: int = 0,
    apart: Collection[str] = (),
) -> None:
    """`apart` names the weights that are known to differ between the ranks, though their values are not."""
    groups = getattr(optimizer, "param_groups", ())
    settings = [{name: each for name, each in group.items() if isinstance(each, int | float)} for group in groups]
    weights = {name: layouts.local(each) for name, each in parameters.items()}
    gradients = {name: _gradient(each) for name, each in parameters.items()}
    changed = _writers(gradients)
    note = seen.Weights(
        model,
        moment,
        {name: records.rank() if name in apart else fingerprint.of(each) for name, each in weights.items()},
        Stack().site(values=False),
        {name: fingerprint.of(each, None if name in changed else _GLIMPSE) for name, each in gradients.items()},
        backward,
        forwards,
        repr(settings),
        history.made_at(optimizer),
        tuple(float(each["lr"]) for each in settings if "lr" in each),
        _writers(weights),
        changed,
    )
    link.current().note(note)


def _gradient(parameter: Any) -> torch.Tensor | None:
    """None for one that the optimizer has yet to sum over the ranks."""
    gradient = parameter.grad
    if layouts.is_distributed(gradient) and gradient.placements != getattr(parameter, "placements", None):
        return None
    gradient = layouts.local(gradient)
    if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
        with contextlib.suppress(dist.DistBackendError):  # a peer crashed, which is reported there
            pending.settle_awaited(gradient)
    return gradient


def _writers(tensors: Mapping[str, torch.Tensor | None]) -> dict[str, Site]:
    return {name: site for name, each in tensors.items() if each is not None and (site := core.last_writer(each))}


def _find(held: list[torch.Tensor]) -> dict[seen.Model, dict[str, int]]:
    """Shards have nothing to compare but their learning rates, so they get no parameters."""
    grouped: dict[tuple[seen.Spread, tuple[int, ...]], tuple[CallStack, dict[str, int]]] = {}
    places = {id(each): place for place, each in enumerate(held)}
    names: dict[int, str] = {}
    for parameter, (how, members, site) in layouts.of(held):
        _, found = grouped.setdefault((how, members), (site, {}))
        if how != "shards":
            names, place = names or _names(), places[id(parameter)]
            name = names.get(id(parameter), "")
            found[name if name and name not in found else f"{name} (the optimizer's parameter {place})".strip()] = place
    models = {}
    for (how, members), (site, found) in grouped.items():
        _models[group := f"{how} {members}"] += 1
        models[group, _models[group]] = found
        link.current().note(seen.Replica((group, _models[group]), members, site, how))
    return models


def _names() -> dict[int, str]:
    """Each parameter's name in the outermost module that has it."""
    names: dict[int, str] = {}
    for root in (module for module in history.outermost_modules() if "_parameters" in vars(module)):
        for name, parameter in nn.Module.named_parameters(root):
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, "")
            names.setdefault(id(parameter), name)
    return names
