"""DataParallel's replicas have no `parameters()`."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.objects import Parameters
from drygpu.lint.rule import Clean, Faulty, Rule


class ReplicaParameters(Rule):
    kind = "replica-parameters"
    calls = ("next",)
    examples = (
        Faulty(
            """
            class Block(nn.Linear):
                def forward(self, x):
                    return super().forward(x.to(next(self.parameters()).dtype))  # <-

            nn.DataParallel(Block(4, 4).cuda())(torch.ones(4, 4))
            """
        ),
        Clean(
            """
            class Block(nn.Linear):
                def forward(self, x):
                    return super().forward(x.to(next(self.parameters()).dtype))

            Block(4, 4).cuda()(torch.ones(4, 4).cuda())
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        wrapper, given = self.it.replicating, call.get(0)
        if wrapper and len(call.args) == 1 and isinstance(given, Parameters) and given.module in wrapper.tree():
            self.report(
                call.site,
                f"{call.site.brief} raises StopIteration in DataParallel's replicas, whose parameters() is empty.",
                "Ask an input or a named weight instead, as in self.linear.weight.device.",
                crash=call.site,
                related={"the model is wrapped here": wrapper.site},
            )
