"""What `forward` stores on the module is stored on a replica, which DataParallel throws away."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Assignment, Lookup
from drygpu.lint.flow.placed import Module, Tensor
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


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
        self._written: dict[tuple[Module, str], SourceNode] = {}

    def on_assignment(self, event: Assignment) -> None:
        if self.it.replicating and event.name:
            self._written[event.owner, event.name] = event.site
            event.owner.is_watched = True
            is_buffer = isinstance(event.previous, Tensor) and event.previous.role == "buffer"
            statement = event.site.statement().node
            in_place = isinstance(statement, ast.AugAssign) and isinstance(event.previous, Tensor)
            builds_on_itself = event.site.code in ast.unparse(getattr(statement, "value", statement))
            if is_buffer and builds_on_itself and not (in_place or ".to(" in event.site.statement().code):
                self._report(event.site, None)
        else:
            self._written.pop((event.owner, event.name), None)

    def on_read(self, lookup: Lookup) -> None:
        written = self._written.get((lookup.module, lookup.name))
        if written and not self.it.calling:
            self._report(written, lookup.site)

    def _report(self, written: SourceNode, read: SourceNode | None) -> None:
        self.report(
            written,
            f"{written.brief} is set on a replica, which DataParallel discards, so the model never sees it.",
            "Return the value from forward, update a buffer in place, or use DistributedDataParallel.",
            related={"it is read here": read},
        )
