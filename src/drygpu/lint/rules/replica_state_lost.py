"""What `forward` stores on the module is stored on a replica, which DataParallel throws away."""

from __future__ import annotations

from drygpu.lint.flow.events import Assignment, Lookup
from drygpu.lint.flow.values import Object
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site


class ReplicaStateLost(Rule):
    kind = "replica-state-lost"
    severity = "warning"
    examples = (
        Faulty(
            """
            class Counter(nn.Linear):
                def __init__(self):
                    super().__init__(4, 4)
                    self.last = None

                def forward(self, x):
                    self.last = super().forward(x)  # <-
                    return self.last

            model = nn.DataParallel(Counter().cuda())
            model(torch.ones(4, 4))
            print(model.module.last)
            """
        ),
        Clean(
            """
            class Scratch(nn.Linear):
                def forward(self, x):
                    self.last = super().forward(x)
                    return self.last

            nn.DataParallel(Scratch(4, 4).cuda())(torch.ones(4, 4))
            """
        ),
    )

    def start(self) -> None:
        self._written: dict[tuple[Object, str], Site] = {}

    def on_assignment(self, event: Assignment) -> None:
        if self.it.replicating and event.name:
            self._written[event.owner, event.name] = event.site
            event.owner.state["watched"] = True
        else:
            self._written.pop((event.owner, event.name), None)

    def on_read(self, lookup: Lookup) -> None:
        written = self._written.get((lookup.module, lookup.name))
        if written and not self.it.calling:
            self.report(
                written,
                f"{written.brief} is set on a replica, which DataParallel discards, so the model never sees it.",
                "Return the value from forward, or use DistributedDataParallel.",
                related={"it is read here": lookup.site},
            )
