"""Note where an optimizer was built and loaded, and notice when it steps parameters that the model has dropped."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from drygpu.machine import optimizer_step, patch
from drygpu.machine.observe import history, lost_parameters
from drygpu.machine.optimizer_step import parameters_of
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.protocol.site import Site

_STEPS_WATCHED = 3  # a new parameter may get its first gradient a little late

# (module's id, attribute) -> the line that replaced it, and the ids of the parameters that were there before
_replaced: dict[tuple[int, str], tuple[Site, set[int]]] = {}
_steps_to_watch: dict[int, int] = {}  # by optimizer's id


def install() -> None:
    patch.observe(Optimizer, "add_param_group", before=_given_parameters)
    patch.observe(Optimizer, "load_state_dict", before=_loading)
    nn.modules.module.register_module_parameter_registration_hook(patch.hook(_registering))
    nn.modules.module.register_module_module_registration_hook(patch.hook(_registering))
    optimizer_step.before.listeners.append(_stepping)


def _given_parameters(caller: FrameType, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> None:
    history.of(optimizer, caller)
    _steps_to_watch[id(optimizer)] = _STEPS_WATCHED


def _loading(caller: FrameType, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> None:
    history.of(optimizer, caller).loaded = history.user_site(caller)


def _registering(caller: FrameType, module: nn.Module, name: str, new: Any) -> None:
    if not _steps_to_watch or "_is_replica" in module.__dict__:
        return
    history.of(module, caller)
    old = _parameters_at(module, name)
    site = history.user_site(caller)
    if old and site and records.is_new("replaced", site, id(module), name):
        _replaced[id(module), name] = site, {id(parameter) for parameter in old}
        _watch_again()
    elif not old and isinstance(new, nn.Parameter):  # perhaps a new model, for an old optimizer
        _watch_again()


def _watch_again() -> None:
    for key in list(_steps_to_watch):
        _steps_to_watch[key] = _STEPS_WATCHED
        if history.subject(key) is None:
            del _steps_to_watch[key]


def _parameters_at(module: nn.Module, name: str) -> list[torch.Tensor]:
    if (child := module._modules.get(name)) is not None:
        return list(child.parameters())
    return [] if module._parameters.get(name) is None else [module._parameters[name]]


def _stepping(optimizer: Optimizer, closure: object) -> None:
    if not _steps_to_watch.get(id(optimizer)):
        return
    _steps_to_watch[id(optimizer)] -= 1
    lost_parameters.review()
    idle = all(parameter.grad is None for parameter in parameters_of(optimizer))
    if not (_replaced or idle):
        return
    stepped = _ids(optimizer)
    optimized = set().union(*map(_ids, history.living(Optimizer)))
    built = history.made_at(optimizer)
    for (key, name), (site, old) in list(_replaced.items()):
        module = history.subject(key)
        now = _parameters_at(module, name) if isinstance(module, nn.Module) else []  # its id may be another's now
        if all(id(parameter) in optimized for parameter in now):
            del _replaced[key, name]
        elif stepped & (old - set(map(id, now))) and _any_neglected(now, optimized):
            del _replaced[key, name]
            records.write(seen.StaleOptimizer(built, type(module).__name__, site, name))
            return
    if idle and built and closure is None:
        _review_idle(optimizer, built, optimized)


def _review_idle(optimizer: Optimizer, built: Site, optimized: set[int]) -> None:
    """No parameter of this optimizer has a gradient. Is a newer copy of its model being trained in their place?"""
    shapes = [parameter.shape for parameter in parameters_of(optimizer) if parameter.requires_grad]
    for module in history.living(nn.Module, after=optimizer):
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if [parameter.shape for parameter in trained] == shapes and _any_neglected(trained, optimized):
            if records.is_new("stale-optimizer", built):
                records.write(seen.StaleOptimizer(built, type(module).__name__))
            return


def _any_neglected(parameters: list[torch.Tensor], optimized: set[int]) -> bool:
    return any(
        id(parameter) not in optimized and parameter.is_leaf and parameter.grad is not None for parameter in parameters
    )


def _ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))
