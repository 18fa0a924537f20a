"""A new tensor that is made on the CPU, by default, and then meets one on a GPU."""

from __future__ import annotations

import ast
import re

from drygpu.idioms import FACTORIES
from drygpu.lint.flow.events import Mismatch
from drygpu.lint.flow.placed import CPU
from drygpu.lint.questions import is_model_input
from drygpu.lint.repairs import add_argument, is_always_tensor
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name


class FactoryWithoutDevice(Rule):
    kind = "factory-without-device"
    examples = (
        Faulty(
            """
            class Positions(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.table = nn.Embedding(8, 4)

                def forward(self, x):
                    return x + self.table(torch.arange(x.size(1)))  # <-

            Positions().cuda()(torch.ones(2, 3, 4, device="cuda"))
            """
        ),
        Faulty(
            """
            def shifted(x):
                return x + torch.arange(x.size(0))  # <-

            shifted(torch.ones(3, device="cuda"))
            """,
            fixed="torch.arange(x.size(0), device=x.device)",
        ),
        Faulty(
            """
            class Reader(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.rnn = nn.LSTM(4, 4)

                def forward(self, x, state=None):
                    if state is None:
                        state = self.blank(x.size(1))
                    return self.rnn(x, state)

                def blank(self, batch):
                    return torch.zeros(1, batch, 4), torch.zeros(1, batch, 4)  # <-
            """
        ),
        Clean(
            """
            class Harmless(nn.Module):
                def forward(self, x, steps):
                    if torch.rand(1) < 0.5:
                        x = x[torch.randperm(len(x))] * torch.tensor(2.0)
                    ramp = torch.arange(4) * steps
                    x[0] = torch.zeros(4)
                    return x + ramp.to(x) + torch.ones(4).type_as(x) + torch.ones_like(x)
            """
        ),
        Clean(
            """
            torch.set_default_device("cuda")
            torch.ones(3, device="cuda") + torch.ones(3)
            """
        ),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = mismatch.origin
        is_new_on_cpu = origin and origin.how == "factory" and not origin.holder and mismatch.stray.device == CPU
        if not (origin and is_new_on_cpu) or is_model_input(self.it, mismatch):
            return
        site = origin.site
        partner = _partner(site, mismatch)
        fix = f"Pass device={partner or 'other'}.device where it is made."
        function = site.function()
        self.report(
            site,
            f"{site.brief} {mismatch.summary}.",
            fix if last_name(site.node) in FACTORIES else "Move it with .to(device) where it is made.",
            crash=mismatch.site,
            group=None if function == site.source.whole else function,
            repair=add_argument(site, f"device={partner}.device") if partner else None,
        )


def _partner(factory: SourceNode, mismatch: Mismatch) -> str | None:
    """The `x` of `x + torch.ones(...)`. The new tensor has no other use, so it can only work on the device of `x`."""
    name, operation = last_name(factory.node), mismatch.site.node
    is_plain = name in FACTORIES and all(keyword.arg in ("dtype", "size") for keyword in factory.node.keywords)
    # A GPU draws other random numbers, and a tensor that has no dimensions may work from the CPU.
    if not (is_plain and isinstance(operation, ast.BinOp)) or re.search("rand|normal|tensor|array", name):
        return None
    other = {operation.left: operation.right, operation.right: operation.left}.get(factory.node)
    return other.id if isinstance(other, ast.Name) and is_always_tensor(factory.at(other), mismatch.other) else None
