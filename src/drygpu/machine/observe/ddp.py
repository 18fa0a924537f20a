"""One DDP model: checksums of its weights as it trains, and anything seen that would make its replicas drift apart."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from drygpu.machine import core, optimizer_step, values
from drygpu.machine.nccl import link
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import copies, fingerprint, ungraded
from drygpu.protocol import observations as seen
from drygpu.protocol import records
from drygpu.protocol.site import CallStack

# How long to watch for a forward pass that bypasses DDP. The hook slows every module, and such a pass comes every
# step or two.
_TRAP_STEPS = 4


def _lacks_gradient(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and parameter.grad is None


class Replica:
    def __init__(self, ddp: Any, key: tuple[str, int], members: tuple[int, ...]) -> None:
        self.key, self.members = key, members
        self._ddp = weakref.ref(ddp)
        parameters = self._parameters(ddp)
        self._known = weakref.WeakValueDictionary({id(each): each for each in parameters.values()})
        self._reduced = {id(each) for each in parameters.values() if each.requires_grad}
        self._trained = [weakref.ref(each) for each in parameters.values() if each.requires_grad]
        self._lacks_gradient = False  # after the last backward pass, for any of those
        self._size = sum(each.numel() * each.element_size() for each in parameters.values() if each.requires_grad)
        self._forwards = 0  # those whose gradients DDP will reduce
        # For each optimizer: its steps, and the count of forward passes at the last of them.
        self._steps: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._next_is_due: dict[int, bool] = {}  # by optimizer's id: whether its next step takes checksums
        self._untrained = self._sums(parameters)
        self._unsynced: CallStack | None = None
        self._backward = CallStack()
        self._suspected: set[str] = set()
        self._unreduced: set[str] = set()  # the parameters that were stepped with a gradient that DDP left alone
        self._shares_by_hand = False
        self._trap: Any = None
        self._trap_steps = _TRAP_STEPS
        site = Stack().site(values=False)
        link.current().note(seen.Replica(key, members, site))
        reduced = [name for name, each in parameters.items() if each.requires_grad]
        records.write(seen.DdpBuilt(site.innermost, reduced))

    def forward(self, ddp: Any) -> None:
        if ddp.require_backward_grad_sync:
            self._forwards, self._unsynced = self._forwards + 1, None
        elif self._unsynced is None and "no_sync" not in self._suspected:
            self._unsynced = Stack().site(values=False)

    def after_backward(self) -> None:
        if not self._steps or any(self._next_is_due.values()):
            self._backward = Stack().site(values=False)
        lacked, self._lacks_gradient = self._lacks_gradient, any(_lacks_gradient(each()) for each in self._trained)
        ddp = self._watched() if lacked or self._lacks_gradient else None
        if (
            ddp is not None
            and self._forwards
            and not (ddp.find_unused_parameters or ddp.static_graph or self._unsynced)
        ):
            reduced = ((name, each) for name, each in self._parameters(ddp).items() if id(each) in self._reduced)
            ungraded.report(self.key, "DDP", ddp.module, {name: each.grad is not None for name, each in reduced})

    def before_step(self, optimizer: Any) -> None:
        step, forwards = self._steps.get(optimizer, (0, 0))
        self._steps[optimizer] = (step := step + 1, self._forwards)
        is_due = self._next_is_due.get(id(optimizer), True) or step == 1
        self._next_is_due[id(optimizer)] = copies.is_due(step + 1, self._size)
        self._trap_steps -= self._trap is not None
        if "bypass" in self._suspected or not self._trap_steps:
            self._disarm()
        if not is_due or (ddp := self._watched()) is None:
            return
        parameters = self._parameters(ddp)
        held = set(map(id, optimizer_step.parameters_of(optimizer)))
        trained = {name: each for name, each in parameters.items() if id(each) in held}
        if not trained:
            return
        with_gradient = {name: each for name, each in trained.items() if each.grad is not None}
        self._look_for_causes(ddp, with_gradient, reduced=self._forwards > forwards)
        self._report(parameters, (type(optimizer).__name__, next(iter(trained)), step), optimizer)

    def see_call_by_hand(self, tensors: Sequence[torch.Tensor]) -> None:
        """Without values, any call of the program's own that could carry a weight or a gradient may keep them equal."""
        if not self._shares_by_hand and (ddp := self._ddp()) is not None:
            least = min((each.numel() for each in self._parameters(ddp).values()), default=0)
            self._shares_by_hand = any(each.is_floating_point() and each.numel() >= least for each in tensors)

    def leaving(self) -> None:
        """A rank may load or average weights for itself at the end, so those count only if there is a suspect."""
        self._disarm()
        if (ddp := self._watched()) is None or len(self.members) < 2:
            return
        parameters = self._parameters(ddp)
        if not self._forwards and not self._steps and self._sums(parameters) != self._untrained:
            self._suspect(seen.Suspect(self.key, "idle"))  # trained by hand, and never through the wrapper
        if self._suspected:
            self._report(parameters, "end")

    def _watched(self) -> Any:
        """Under join the ranks count steps differently, and a hook such as post-local SGD lets them drift by design."""
        ddp = self._ddp()
        if ddp is None or getattr(getattr(ddp, "_join_config", None), "enable", False):
            return None
        return None if getattr(ddp, "_comm_hooks", None) and self._forwards else ddp

    @staticmethod
    def _parameters(ddp: Any) -> dict[str, torch.Tensor]:
        named = ((name.removeprefix("module."), each) for name, each in ddp.named_parameters())
        return {name: each for name, each in named if name not in ddp.parameters_to_ignore}

    @staticmethod
    def _sums(parameters: dict[str, torch.Tensor]) -> dict[str, int | None]:
        return {name: fingerprint.of(each) for name, each in parameters.items()}

    def _report(self, parameters: dict[str, torch.Tensor], moment: Hashable, optimizer: Any = None) -> None:
        apart = self._unreduced if values.shapes_only and not self._shares_by_hand else ()
        copies.report(self.key, moment, parameters, optimizer, self._backward, self._forwards, apart)

    def _suspect(self, suspect: seen.Suspect) -> None:
        if suspect.what not in self._suspected:
            self._suspected.add(suspect.what)
            link.current().note(suspect)

    def _look_for_causes(self, ddp: Any, with_gradient: dict[str, torch.Tensor], *, reduced: bool) -> None:
        for name, parameter in with_gradient.items():
            if not reduced or self._known.get(id(parameter)) is not parameter or id(parameter) not in self._reduced:
                self._unreduced.add(name)
            if self._known.get(id(parameter)) is not parameter:
                origin = core.origin(parameter) if type(parameter) is torch.nn.Parameter else None
                self._suspect(seen.Suspect(self.key, "added", name, origin))
            elif id(parameter) not in self._reduced:
                self._suspect(seen.Suspect(self.key, "unfrozen", name, site=Stack().site(values=False)))
        if with_gradient and not reduced:
            if self._unsynced is not None:
                self._suspect(seen.Suspect(self.key, "no_sync", site=self._unsynced))
            else:
                self._suspect(seen.Suspect(self.key, "idle"))
                self._arm(ddp)

    def _arm(self, ddp: Any) -> None:
        """Catch the next forward pass that goes round the wrapper. A global hook leaves the model itself untouched."""
        if "bypass" in self._suspected or self._trap is not None or not self._trap_steps:
            return
        if any(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {}).values()):
            return  # a compiled module warns the user of any global hook
        inside = {id(module) for module in ddp.module.modules()}
        methods = {cls.__name__ for module in ddp.module.modules() for cls in type(module).__mro__}

        def trap(module: Any, _: object) -> None:
            if not torch.compiler.is_compiling() and id(module) in inside and torch.is_grad_enabled():
                stack = Stack()
                if not stack.passes_through("/torch/nn/parallel/distributed.py"):
                    site, classes = stack.site(values=False), tuple(sorted(methods))
                    self._suspect(seen.Suspect(self.key, "bypass", site=site, classes=classes))

        self._trap = torch.nn.modules.module.register_module_forward_pre_hook(trap)

    def _disarm(self) -> None:
        if self._trap is not None:
            self._trap.remove()
            self._trap = None
