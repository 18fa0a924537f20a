"""A parameter that is added or replaced after the optimizer was made, which therefore never updates it."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Assignment, Call
from drygpu.lint.flow.values import Object, is_a
from drygpu.lint.hints import is_trainable
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site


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
        self._optimizers: list[Object] = []
        self._stale: list[tuple[Object, Assignment]] = []
        self._stepped: set[Object] = set()

    def on_optimizer(self, optimizer: Object) -> None:
        self._optimizers.append(optimizer)
        # A new optimizer may be meant for the new parameters.
        self._stale = []

    def on_assignment(self, event: Assignment) -> None:
        if is_trainable(event):
            holders = [optimizer for optimizer in self._optimizers if event.owner in optimizer.state["modules"]]
            self._stale += [(optimizer, event) for optimizer in holders[-1:]]

    def on_call(self, call: Call) -> None:
        optimizer = call.receiver if is_a(call.receiver, "optimizer") else call.get(0)  # scaler.step(optimizer)
        if call.name == ".add_param_group":
            self._stale = []
        elif isinstance(optimizer, Object):
            self._stepped.add(optimizer)
            self._judge([pair for pair in self._stale if pair[0] is optimizer])

    def on_finish(self, _: None) -> None:
        self._judge([pair for pair in self._stale if pair[0] not in self._stepped])

    def _judge(self, stale: list[tuple[Object, Assignment]]) -> None:
        for optimizer, event in stale:
            if "param_groups" not in event.site.source.text or "param_groups" not in _function_around(event.site):
                self.report(
                    event.site,
                    f"{event.site.brief} gets new parameters after the optimizer was made, so they are never updated.",
                    "Make the optimizer after the last change to the model.",
                    related={"the optimizer is made here": optimizer.site},
                )


def _function_around(site: Site) -> str:
    function = site.enclosing(ast.FunctionDef)
    return site.at(function).lines if function else site.source.text
