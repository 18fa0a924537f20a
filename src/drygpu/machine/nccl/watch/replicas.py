"""One DDP model: checksums of its weights as it trains, and anything seen that would make its replicas drift apart."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from drygpu import records
from drygpu.machine import core
from drygpu.machine.nccl import link, wire
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.nccl.watch import fingerprint

_IDLE_STEPS = 3  # several optimizers may step after one forward pass
_MOST_TRAPS = 3


class Replica:
    def __init__(self, ddp: Any, key: tuple[str, int], members: tuple[int, ...]) -> None:
        self.key, self.members = key, members
        self._ddp = weakref.ref(ddp)
        parameters = self._parameters(ddp)
        self._known = weakref.WeakValueDictionary({id(each): each for each in parameters.values()})
        self._reduced = {id(each) for each in parameters.values() if each.requires_grad}
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._idle = _IDLE_STEPS  # optimizer steps since the last forward pass that will reduce its gradients
        self._unsynced: wire.Site | None = None
        self._suspected: set[str] = set()
        self._trap: Any = None
        self._traps = 0
        site = Stack().site(values=False)
        link.current().send(wire.Note("replica", key, (members, site)))
        reduced = [name for name, each in parameters.items() if each.requires_grad]
        records.write("ddp", parameters=reduced, site=site.frames[-1][:2] if site.frames else None)

    def forward(self, ddp: Any) -> None:
        if ddp.require_backward_grad_sync:
            self._idle, self._unsynced = 0, None
        elif self._unsynced is None and "no_sync" not in self._suspected:
            self._unsynced = Stack().site(values=False)

    def before_step(self, optimizer: Any) -> None:
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        self._idle += 1
        self._disarm()
        # Every one of the first 32 steps, then ever more rarely.
        if (ddp := self._watched()) is None or step % (1 << max(step.bit_length() - 5, 0) * 2):
            return
        parameters = self._parameters(ddp)
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        trained = {name: each for name, each in parameters.items() if id(each) in held}
        if not trained:
            return
        self._look_for_causes(ddp, {name: each for name, each in trained.items() if each.grad is not None})
        self._report(parameters, (type(optimizer).__name__, next(iter(trained)), step))

    def leaving(self) -> None:
        """A rank may load or average weights for itself at the end, so those count only if there is a suspect."""
        self._disarm()
        if (ddp := self._watched()) is not None and self._suspected:
            self._report(self._parameters(ddp), "end")

    def _watched(self) -> Any:
        """Under join the ranks count steps differently, and a hook such as post-local SGD lets them drift by design."""
        ddp = self._ddp()
        if ddp is None or getattr(getattr(ddp, "_join_config", None), "enable", False):
            return None
        return None if getattr(ddp, "_comm_hooks", None) and not self._suspected and self._idle <= _IDLE_STEPS else ddp

    @staticmethod
    def _parameters(ddp: Any) -> dict[str, Any]:
        ignored = ddp.parameters_to_ignore
        return {name: each for name, each in ddp.module.named_parameters() if name not in ignored}

    def _report(self, parameters: dict[str, Any], moment: object) -> None:
        sums = {name: fingerprint.of(each) for name, each in parameters.items()}
        link.current().send(wire.Note("weights", (self.key, moment), sums))

    def _suspect(self, what: str, *facts: object) -> None:
        if what not in self._suspected:
            self._suspected.add(what)
            link.current().send(wire.Note("suspect", (self.key, what), facts))

    def _look_for_causes(self, ddp: Any, with_gradient: dict[str, Any]) -> None:
        for name, parameter in with_gradient.items():
            if self._known.get(id(parameter)) is not parameter:
                origin = core.origin(parameter) if type(parameter) is torch.nn.Parameter else None
                self._suspect("added", name, origin and tuple(origin))
            elif id(parameter) not in self._reduced:
                self._suspect("unfrozen", name)
        if with_gradient and self._idle > _IDLE_STEPS:
            if self._unsynced is not None:
                self._suspect("no_sync", self._unsynced)
            else:
                self._suspect("idle", Stack().site(values=False))
                self._arm(ddp)

    def _arm(self, ddp: Any) -> None:
        """Catch the next forward pass that goes round the wrapper. A global hook leaves the model itself untouched."""
        if "bypass" in self._suspected or self._traps == _MOST_TRAPS:
            return
        self._traps += 1
        inside = {id(module) for module in ddp.module.modules()}
        methods = {cls.__name__ for module in ddp.module.modules() for cls in type(module).__mro__}

        def trap(module: Any, _: object) -> None:
            if not torch.compiler.is_compiling() and id(module) in inside and torch.is_grad_enabled():
                stack = Stack()
                if not stack.passes_through("/torch/nn/parallel/distributed.py"):
                    self._suspect("bypass", stack.site(values=False), sorted(methods))

        self._trap = torch.nn.modules.module.register_module_forward_pre_hook(trap)

    def _disarm(self) -> None:
        if self._trap is not None:
            self._trap.remove()
            self._trap = None
