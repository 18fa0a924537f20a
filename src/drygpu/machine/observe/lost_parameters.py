"""`nn.Parameter(...).cuda()` is a copy of a parameter that nothing holds, so nothing trains or saves it."""

from __future__ import annotations

import atexit
import itertools
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from drygpu.machine import compat, optimizer_step
from drygpu.machine.observe import history
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.protocol.site import Site
from drygpu.usercode import is_user_file

CONTAINERS = (list, tuple, dict)
_MAX_STEPS = 6  # operators between a parameter and its copy: a move, with some reshaping or scaling around it

_suspects: dict[tuple[int, str], Site] = {}


def install() -> None:
    atexit.register(review)


def assigning(caller: FrameType, module: nn.Module, name: str, value: Any) -> None:
    """`value` requires gradients, or is a plain container that may be filled later."""
    suspect = type(value) in CONTAINERS or _copied_parameter(value) is not None
    site = Site(caller.f_code.co_filename, caller.f_lineno)
    if suspect and is_user_file(site.file) and records.is_new("lost", site):
        _suspects[id(module), name] = site
        # The module may be gone before the next review, as it is when main() returns without training.
        if type(value) not in CONTAINERS and _is_held_by_the_copy_alone(value):
            _report(module, name, _suspects.pop((id(module), name)))


def review() -> None:
    """Judge the suspects, now that the program has had time to register their parameters somewhere."""
    if not _suspects:
        return
    held = _registered_parameters()
    for optimizer in history.living(torch.optim.Optimizer):
        held.update(map(id, optimizer_step.parameters_of(optimizer)))
    while _suspects:
        (key, name), site = _suspects.popitem()
        module = history.subject(key)
        value = None if module is None else module.__dict__.get(name)
        items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
        copied = [_copied_parameter(item) for item in itertools.islice(items, 16)]
        if any(parameter is not None and id(parameter) not in held for parameter in copied):
            _report(module, name, site)


def _registered_parameters() -> set[int]:
    """The children of a copied or unpickled module have no history, so they are reached through their parent."""
    pending, visited, held = history.living(nn.Module), set[int](), set[int]()
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in visited:
            visited.add(id(module))
            held.update(map(id, module.__dict__.get("_parameters", {}).values()))
            pending += module.__dict__.get("_modules", {}).values()
    return held


def _report(module: nn.Module, name: str, site: Site) -> None:
    records.write(seen.ParameterLost(site, type(module).__name__, name))


def _copied_parameter(value: Any) -> nn.Parameter | None:
    """The parameter that `value` is a copy of, if it is one on another device."""
    node = value.grad_fn if type(value) is torch.Tensor else None
    for _ in range(_MAX_STEPS):
        inputs = [earlier for earlier, _ in getattr(node, "next_functions", ()) if earlier is not None]
        if len(inputs) != 1:
            break
        node = inputs[0]
    leaf = getattr(node, "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) and leaf.device != value.device else None


def _is_held_by_the_copy_alone(value: torch.Tensor) -> bool:
    parameter, unheld = _copied_parameter(value), object()
    # Python versions count a local differently, so another local is the measure. torch may hold a reference too.
    return sys.getrefcount(parameter) <= sys.getrefcount(unheld) + compat.references_from_torch()
