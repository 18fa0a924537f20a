"""The parameters that a backward pass leaves without a gradient. If the ranks differ in those, they hang."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from types import FrameType
from typing import Any, Literal

from torch import nn

from drygpu.machine import patch
from drygpu.machine.nccl import link
from drygpu.machine.observe import history
from drygpu.protocol.observations import Ungraded
from drygpu.protocol.site import Site

_reported: dict[Hashable, list[str]] = {}


def install() -> None:
    def watch(module: Any) -> None:
        patch.observe(module.FSDPParamGroup, "post_backward", before=_reducing)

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
        connection.note(Ungraded(key, wrapper, {prefix + name: tuple(_path(model, name)) for name in names}))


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
