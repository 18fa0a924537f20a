"""A parameter that joins a model after DistributedDataParallel has taken stock of them."""

from __future__ import annotations

from drygpu.lint.flow.events import Assignment, Forward
from drygpu.lint.flow.modules import APEX, DDP
from drygpu.lint.flow.values import FALSE, Module
from drygpu.lint.hints import is_trainable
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
        self._wrappers: dict[Module, Module] = {}
        self._late: dict[Module, list[Assignment]] = {}
        self._used: set[Module] = set()

    def on_wrap(self, pair: tuple[Module, Module]) -> None:
        wrapper, inner = pair
        if wrapper.type in (DDP, APEX):
            self._late.pop(self._wrappers.get(inner, wrapper), None)
            self._wrappers.update(dict.fromkeys(wrapper.tree(), wrapper))

    def on_assignment(self, event: Assignment) -> None:
        if event.owner in self._wrappers and is_trainable(event):
            self._late.setdefault(self._wrappers[event.owner], []).append(event)  # type: ignore[index]

    def on_forward(self, event: Forward) -> None:
        if event.module.type in (DDP, APEX) and self.it.world["grad"] is not FALSE:
            self._used.add(event.module)
            self._judge(event.module)

    def on_finish(self, _: None) -> None:
        for wrapper in self._late.keys() - self._used:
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
