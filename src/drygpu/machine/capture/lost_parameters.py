"""`nn.Parameter(...).cuda()` is a copy of a parameter that nothing holds, so nothing trains or saves it."""

from __future__ import annotations

import atexit
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu import records
from drygpu.machine.capture import history, notes

_suspects: dict[tuple[int, str], history.Site] = {}


def install() -> None:
    atexit.register(review)


def assigning(caller: FrameType, module: nn.Module, name: str, value: torch.Tensor) -> None:
    if _copied_parameter(value) is not None and (site := history.user_site(caller)) and notes.is_new("lost", site):
        _suspects[id(module), name] = site
        # The module may be gone before the next review, as it is when main() returns without training.
        if _is_held_by_the_copy_alone(value):
            _report(module, name, _suspects.pop((id(module), name)))


def review() -> None:
    """Judge the suspects, now that the program has had time to register their parameters somewhere."""
    if not _suspects:
        return
    held = {id(parameter) for module in history.living(nn.Module) for parameter in module._parameters.values()}
    for optimizer in history.living(torch.optim.Optimizer):
        held.update(id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    while _suspects:
        (key, name), site = _suspects.popitem()
        module = history.subject(key)
        parameter = None if module is None else _copied_parameter(module.__dict__.get(name))
        if parameter is not None and id(parameter) not in held:
            _report(module, name, site)


def _report(module: nn.Module, name: str, site: history.Site) -> None:
    records.write("parameter-lost", site=site, module=type(module).__name__, attribute=name)


def _copied_parameter(value: Any) -> nn.Parameter | None:
    """The parameter that `value` is a copy of, if it is one on another device."""
    node = getattr(value, "grad_fn", None)
    while type(node).__name__.startswith("ToCopyBackward"):
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    leaf = getattr(node, "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) and leaf.device != value.device else None


def _is_held_by_the_copy_alone(value: torch.Tensor) -> bool:
    parameter = _copied_parameter(value)
    # References: the name above, getrefcount's argument, and the one with which torch keeps the object for the graph.
    return sys.getrefcount(parameter) <= 3
