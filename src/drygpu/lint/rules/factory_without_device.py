"""A new tensor that is made on the CPU, by default, and then meets one on a GPU."""

from __future__ import annotations

import ast
import re

from drygpu.lint.edits import add_argument
from drygpu.lint.flow.events import Call, Mismatch
from drygpu.lint.flow.tensors import FACTORIES
from drygpu.lint.flow.values import CPU, Device
from drygpu.lint.hints import is_model_input, stray_origin, tensors_at_hand
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site, last_name


class FactoryWithoutDevice(Rule):
    kind = "factory-without-device"
    calls = tuple(f"torch.{name}" for name in sorted(FACTORIES))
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
            """,
            fixed="torch.arange(x.size(1), device=x.device)",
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

    def start(self) -> None:
        self._at_hand: dict[Site, dict[str, Device]] = {}

    def on_call(self, call: Call) -> None:
        if not ({"device", "generator", "pin_memory", "out"} & call.kwargs.keys()):
            self._at_hand[call.site] = tensors_at_hand(self.it, call.site)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = stray_origin(mismatch)
        if not origin or origin.how != "factory" or origin.holder or mismatch.stray.device != CPU:
            return
        if is_model_input(self.it, mismatch):
            return
        candidates = self._at_hand.get(origin.site, {})
        name = next((name for name, device in candidates.items() if device == mismatch.other.device), None)
        function = origin.site.enclosing(ast.FunctionDef)
        if name and re.search(r"\.numpy\(|\bnp\.|pack_padded", origin.site.at(function).lines):
            name = None  # it may be needed on the CPU as well
        takes_device = last_name(origin.site.node) in FACTORIES
        example = f"{name}.device" if name else "..."
        self.report(
            origin.site,
            f"{origin.site.brief} {mismatch.summary}.",
            f"Pass device={example} where it is made."
            if takes_device
            else "Move it with .to(device) where it is made.",
            crash=mismatch.site,
            edits=(add_argument(origin.site, f"device={example}"),) if name else (),
        )
