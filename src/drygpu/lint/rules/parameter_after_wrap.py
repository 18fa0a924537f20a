"""A parameter that joins a model after DistributedDataParallel has listed the ones that it averages."""

from __future__ import annotations

from drygpu.lint.flow.events import Assignment, Forward
from drygpu.lint.flow.modules import APEX, DDP
from drygpu.lint.flow.placed import Module
from drygpu.lint.flow.values import FALSE
from drygpu.lint.questions import is_trainable
from drygpu.lint.rule import Clean, Faulty, Rule


class ParameterAfterWrap(Rule):
    kind = "parameter-after-wrap"
    severity = "warning"
    examples = (
        Faulty(
            """
            model = DDP(nn.Sequential(nn.Linear(4, 4)).to(device))
            model.module.append(nn.Linear(4, 2).to(device))  # <-
            model(torch.ones(1, 4, device=device)).sum().backward()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            net = nn.Sequential(nn.Linear(4, 4)).to(device)
            model = DDP(net)
            net.append(nn.Linear(4, 2).to(device))
            model = DDP(net)
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._late: dict[Module, list[Assignment]] = {}
        self._used: set[Module] = set()

    def on_assignment(self, event: Assignment) -> None:
        if event.owner.ddp and is_trainable(event):
            self._late.setdefault(event.owner.ddp, []).append(event)

    def on_forward(self, event: Forward) -> None:
        if event.module.type in (DDP, APEX) and self.it.world.grad is not FALSE:
            self._used.add(event.module)
            self._judge(event.module)

    def on_finish(self) -> None:
        for wrapper in [wrapper for wrapper in self._late if wrapper not in self._used]:
            if wrapper.inner and wrapper.inner.ddp is wrapper:  # or else it has been wrapped anew
                self._judge(wrapper)

    def _judge(self, wrapper: Module) -> None:
        for event in self._late.pop(wrapper, ()):
            self.report(
                event.site,
                f"{event.site.brief} adds parameters after the model was wrapped. Their gradients are never averaged, "
                "so the ranks drift apart.",
                "Finish the model before wrapping it in DistributedDataParallel.",
                related={"the model is wrapped here": wrapper.site},
                group=wrapper.site,
            )
