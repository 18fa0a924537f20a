"""The layers that a rank skips, under DDP or FSDP. If the ranks differ in those, they hang."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal

from torch import nn

from drygpu.machine import patch
from drygpu.machine.nccl import link
from drygpu.machine.observe import history
from drygpu.protocol.layers import LayerPath, unused_parts
from drygpu.protocol.observations import Ungraded, UnitRan
from drygpu.protocol.site import Site

_UNITS_KEPT = 1024  # more than a large model runs in one step; ranks that run different units hang within it

_reported: dict[Hashable, list[str]] = {}
_units: dict[int, tuple[weakref.ref[nn.Module], str, int, LayerPath]] = {}  # by id: name, position and path
_passes = itertools.count()


def install() -> None:
    def watch(module: Any) -> None:
        patch.observe(module.FSDPParamGroup, "post_backward", before=_reducing)

    def watch_units(module: Any) -> None:
        patch.observe(module.FSDPState, "_pre_forward", before=_gathering)

    def watch_wrapper(module: Any) -> None:
        patch.observe(module.FullyShardedDataParallel, "forward", before=_running)

    patch.when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", watch_units)
    patch.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", watch_wrapper)
    patch.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param_group", watch)


def forget() -> None:
    _reported.clear()


def report(
    key: Hashable, wrapper: Literal["DDP", "FSDP"], model: nn.Module, graded: Mapping[str, bool], prefix: str = ""
) -> None:
    """`graded` goes by the parameters' names in `model`. A pass that reached none of them was another model's."""
    names = [name for name, has_gradient in graded.items() if not has_gradient]
    if any(graded.values()) and names != _reported.get(key, []) and (connection := link.existing()):
        _reported[key] = names
        used = [name for name, has_gradient in graded.items() if has_gradient]
        paths = {prefix + name: tuple(_path(model, part)) for name, part in unused_parts(names, used).items()}
        connection.note(Ungraded(key, wrapper, paths))


def _gathering(caller: FrameType, state: Any, unit: nn.Module, *unused: Any) -> None:
    _running(caller, unit)


def _running(caller: FrameType, unit: nn.Module, /, *arguments: Any, **keywords: Any) -> None:
    if (connection := link.existing()) is None:
        return
    if id(unit) not in _units or _units[id(unit)][0]() is not unit:  # the outermost unit runs first
        for position, (name, module) in enumerate(unit.named_modules()):
            shown = name.replace("_fsdp_wrapped_module.", "")
            _units[id(module)] = (weakref.ref(module), shown, position, tuple(_path(unit, name)))
    number = next(_passes)
    connection.note(UnitRan(number % _UNITS_KEPT, number, *_units[id(unit)][1:]))


def _path(module: nn.Module | None, name: str) -> Iterator[tuple[str, Site]]:
    for attribute in name.split("."):
        if (known := history.find(module)) and (entry := known.assigned.get(attribute)) and entry.site:
            yield attribute, entry.site
        module = None if module is None else module._modules.get(attribute)


def _reducing(caller: FrameType, group: Any, *unused: Any) -> None:
    """FSDP reduces only the gradients that exist, so a rank that has fewer sends less."""
    if not group.reduce_grads or getattr(group, "reduce_scatter_unused_params", False):
        return
    model = group.modules[0]
    names = {id(module): f"{name}." if name else "" for name, module in model.named_modules()}
    graded = {}
    for parameter in group.fsdp_params:
        whole, place = getattr(parameter, "_unsharded_param", None), parameter._module_info
        if whole is not None and whole.requires_grad and id(place.module) in names:
            has_gradient = whole.grad is not None or parameter.unsharded_accumulated_grad is not None
            graded[names[id(place.module)] + place.param_name] = has_gradient
    unit = group._module_fqn or ""
    report((type(model).__name__, unit), "FSDP", model, graded, f"{unit}." if unit else "")
