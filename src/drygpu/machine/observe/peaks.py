"""Each GPU's peak memory, and what it held then. It is recorded whenever it has grown, since a rank may be killed."""

from __future__ import annotations

import atexit
import collections
import os
from types import FrameType
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer

from drygpu.findings import ROLES, GpuMemory, Holding
from drygpu.machine import core, optimizer_step, patch, roles
from drygpu.machine.cuda import allowance, memory_history
from drygpu.machine.observe import history
from drygpu.machine.start import lifetime
from drygpu.protocol import records
from drygpu.protocol.site import site_at
from drygpu.settings import Settings

_MOST_LINES = 10  # the lines that hold the most are enough to see where the memory went
_GROWTH = 1.01  # a peak that creeps up is not recorded again at every step

_capacity = 0
_owner = 0  # a forked child inherits the ledger, and has no GPU
_recorded: dict[int, int] = {}  # the peak of each GPU in use, when it was last recorded
_at_last_step = 0  # the sum of the peaks


def install(settings: Settings) -> None:
    global _capacity
    _capacity = settings.capacity
    core.on_first_use(_first_use)
    nn.modules.module.register_module_parameter_registration_hook(patch.hook(_registering))
    optimizer_step.before.listeners.append(_before_step)
    optimizer_step.after.listeners.append(_after_step)
    memory_history.out_of_memory_listeners.append(report)
    atexit.register(report)
    lifetime.exit_listeners.append(lambda status, at_once: report() if at_once else None)


def report() -> None:
    if _owner == os.getpid():
        with records.guard("measuring the peak memory"):
            for module in history.living(nn.Module):
                see_weights(module)
                _see_gradients(vars(module).get("_parameters", {}).values())
            for optimizer in history.living(Optimizer):
                _see_state(optimizer)
            _record()


def see_weights(module: nn.Module) -> None:
    if _recorded:
        held = vars(module)
        roles.give("weights", (*held.get("_parameters", {}).values(), *held.get("_buffers", {}).values()))


def _first_use(device: int) -> None:
    global _owner
    _owner, _recorded[device] = os.getpid(), 0


def _registering(caller: FrameType, module: nn.Module, name: str, parameter: Any) -> None:
    if _recorded:
        roles.give("weights", [parameter])


def _see_gradients(parameters: Any) -> None:
    roles.give("gradients", (each.grad for each in parameters if each is not None and each.is_leaf))


def _see_state(optimizer: Optimizer) -> None:
    states = (state for state in vars(optimizer).get("state", {}).values() if isinstance(state, dict))
    roles.give("optimizer", (value for state in states for value in state.values()))


def _before_step(optimizer: Optimizer, closure: object) -> None:
    if core.native.sum_of_peaks() != _at_last_step:
        parameters = optimizer_step.parameters_of(optimizer)
        roles.give("weights", parameters)
        _see_gradients(parameters)
    if closure is None:  # a closure runs the model
        roles.give_to_new_blocks("optimizer")


def _after_step(optimizer: Optimizer) -> None:
    global _at_last_step
    roles.give_to_new_blocks("activations")
    if (peaks := core.native.sum_of_peaks()) != _at_last_step:
        _at_last_step = peaks
        _see_gradients(optimizer_step.parameters_of(optimizer))
        _see_state(optimizer)
        if any(core.native.peak(device) > known * _GROWTH for device, known in list(_recorded.items())):
            _record()


def _record() -> None:
    for device in list(_recorded):
        _recorded[device] = core.native.peak(device)
        records.write(_memory_of(device))


def _memory_of(device: int) -> GpuMemory:
    by_role = dict.fromkeys(ROLES, 0)
    by_line: collections.Counter[tuple[str | None, int | None]] = collections.Counter()

    def add(address: int, role: int, size: int) -> None:
        site = site_at(address)
        by_role[ROLES[role]] += size
        by_line[site[:2] if site else (None, None)] += size

    core.native.held_at_peak(device, core.SiteTotal(add))
    timeline = tuple((allocated, reserved) for allocated, reserved in core.rows(core.native.timeline, device, 2))
    return GpuMemory(
        rank=records.rank(),
        gpu=core.physical_index(device),
        capacity=_capacity,
        allowance=allowance.highest(device),
        allocated=core.native.peak(device),
        reserved=max((reserved for _, reserved in timeline), default=0),
        roles=by_role,
        lines=tuple(Holding(*line, size) for line, size in by_line.most_common(_MOST_LINES)),
        timeline=timeline,
    )
