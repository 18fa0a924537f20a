"""A parameter that is added or replaced after the optimizer was made, which therefore never updates it."""

from __future__ import annotations

from drygpu.lint.flow.events import Assignment, Call
from drygpu.lint.flow.objects import Optimizer
from drygpu.lint.questions import is_trainable
from drygpu.lint.rule import Clean, Faulty, Rule


class StaleOptimizer(Rule):
    kind = "stale-optimizer"
    severity = "warning"
    calls = (".step", ".add_param_group")
    examples = (
        Faulty(
            """
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters())
            model[1] = nn.Linear(4, 2)  # <-
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
            """
        ),
        Clean(
            """
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters())
            model[1] = nn.Linear(4, 2)
            optimizer.add_param_group({"params": model[1].parameters()})
            optimizer.step()
            """
        ),
    )

    def start(self) -> None:
        self._optimizers: list[Optimizer] = []
        self._stale: dict[Optimizer, list[Assignment]] = {}
        self._stepped: set[Optimizer] = set()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        # A new optimizer may be meant for the new parameters.
        self._stale.clear()

    def on_assignment(self, event: Assignment) -> None:
        if is_trainable(event):
            holders = [optimizer for optimizer in self._optimizers if event.owner in optimizer.modules]
            for optimizer in holders[-1:]:
                self._stale.setdefault(optimizer, []).append(event)

    def on_call(self, call: Call) -> None:
        optimizer = call.receiver if isinstance(call.receiver, Optimizer) else call.get(0)  # scaler.step(optimizer)
        if call.name == ".add_param_group":
            self._stale.clear()
        elif isinstance(optimizer, Optimizer):
            self._stepped.add(optimizer)
            self._judge(optimizer)

    def on_finish(self) -> None:
        for optimizer in self._optimizers:
            if optimizer not in self._stepped:
                self._judge(optimizer)

    def _judge(self, optimizer: Optimizer) -> None:
        for event in self._stale.pop(optimizer, ()):
            if not event.site.function().mentions("param_groups"):
                self.report(
                    event.site,
                    f"{event.site.brief} gets new parameters after the optimizer was made, so they are never updated.",
                    "Make the optimizer after the last change to the model.",
                    related={"the optimizer is made here": optimizer.site},
                    group=optimizer.site,
                )
