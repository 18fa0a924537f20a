"""A bound method or closure in an attribute still refers to the original module in DataParallel's replicas."""

from __future__ import annotations

from drygpu.lint.flow.events import Lookup
from drygpu.lint.flow.placed import Module
from drygpu.lint.rule import Clean, Faulty, Rule


class ReplicaUsesOriginal(Rule):
    kind = "replica-uses-original"
    examples = (
        Faulty(
            """
            class Block(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.linear = nn.Linear(4, 4)
                    self.step = lambda x: self.linear(x).relu()  # <-

                def forward(self, x):
                    return self.step(x)

            nn.DataParallel(Block().cuda())(torch.ones(4, 4))
            """
        ),
        Clean(
            """
            class Block(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.linear, self.scale = nn.Linear(4, 4), 2
                    self.step = lambda x: x * self.scale

                def forward(self, x):
                    return self.step(self.linear(x))

            nn.DataParallel(Block().cuda())(torch.ones(4, 4))
            """
        ),
    )

    def on_use(self, lookup: Lookup) -> None:
        site, module, name = lookup
        used = module.attributes[name]
        has_weights = used.has_weights() if isinstance(used, Module) else getattr(used, "role", None)
        if not (self.it.replicating and has_weights):
            return
        for frame in self.it.frames:
            function = frame.function
            if function and function.stored and module in (function.receiver, *function.scope.names.values()):
                if function.receiver is None and any(value is module for value in frame.scope.names.values()):
                    continue  # it was given the replica
                self.report(
                    function.stored,
                    f"{function.stored.brief} is tied to the original module, so every replica uses the {name} on the "
                    "first GPU.",
                    "Choose the method in forward, or make it a real method or a submodule.",
                    crash=site,
                    related={"the model is wrapped here": self.it.replicating.site},
                )
