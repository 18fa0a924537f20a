"""Finding a model's weights in a training checkpoint."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from drygpu.placement.contents import Part, walk
from drygpu.placement.names import bare

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "module", "weights", "net")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|average|shadow)", re.IGNORECASE)


def candidates(checkpoint: Mapping[str, Any], wanted: Mapping[str, Any], model: nn.Module) -> list[Part]:
    """Each dict or list in the checkpoint that may be the model's weights, with its path, such as `model`."""
    ours = {bare(key): value for key, value in wanted.items()}

    def shares_a_key(entry: Any) -> bool:
        named = [(bare(key), value) for key, value in _entries(entry) if isinstance(key, str)]
        return any(key in ours and torch.is_tensor(value) == torch.is_tensor(ours[key]) for key, value in named)

    def inside(path: str, entry: Any) -> list[Part]:
        found = []
        for key, value in _entries(entry):
            is_extra_state = bare(str(key)) in ours or str(key).endswith("_extra_state")
            is_optimizer = isinstance(value, Mapping) and "param_groups" in value
            if isinstance(value, (Mapping, list, tuple, nn.Module)) and not is_optimizer:
                state = value.state_dict() if isinstance(value, nn.Module) else value
                if not is_extra_state or entry is checkpoint:
                    found.append((f"{path}[{key!r}]" if path else str(key), state))
        return found

    if shares_a_key(checkpoint):
        return [("", checkpoint)]
    entries = list(walk([("", checkpoint)], inside))
    holders = [(path, entry) for path, entry in entries if path and isinstance(entry, Mapping) and _shapes(entry)]
    trained = Counter(_shapes([weight for weight in model.parameters() if weight.requires_grad]).values())
    fitting = [(path, entry) for path, entry in entries if shares_a_key(entry) or _resembles(entry, ours, trained)]
    if len(fitting) == 1 and any(_AVERAGE.search(path) for path, _ in fitting):
        # The model itself may be there in a form that only its load hooks understand.
        fitting = [(path, entry) for path, entry in holders if path in _USUAL_ENTRIES] + fitting
    usual = [(name, checkpoint[name]) for name in _USUAL_ENTRIES if isinstance(checkpoint.get(name), Mapping)]
    return fitting or holders or usual[:1] or [("", checkpoint)]


def _entries(entry: Any) -> list[tuple[Any, Any]]:
    return list(entry.items() if isinstance(entry, Mapping) else enumerate(entry))


def _shapes(entry: Any) -> dict[str, torch.Size]:
    """The shapes of an entry's tensors by bare key, without scalars such as step counts."""
    tensors = [(key, value) for key, value in _entries(entry) if torch.is_tensor(value)]
    return {bare(str(key)): value.shape for key, value in tensors if not nn.parameter.is_lazy(value) and value.dim()}


def _resembles(entry: Any, ours: Mapping[str, Any], trained: Counter[torch.Size]) -> bool:
    """Whether, under some prefix, the entry has most of the model's keys, or its shapes under any names."""
    groups: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for key, shape in _shapes(entry).items():
        for start in [0, *(match.end() for match in re.finditer(r"[._/]", key))]:
            groups[key[:start]][key[start:]] = shape
    if not groups:
        return False
    shapes = _shapes(ours)
    every = Counter(shapes.values())
    lazy = {key for key, value in ours.items() if nn.parameter.is_lazy(value)}
    return any(
        2 * sum(key in lazy or shapes.get(key) == shape for key, shape in group.items()) > len(shapes) + len(lazy)
        or (trained or every) <= Counter(group.values()) <= every
        for group in groups.values()
    )
