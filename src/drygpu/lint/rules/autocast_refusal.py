"""CUDA's autocast refuses binary cross entropy on probabilities."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Forward
from drygpu.lint.flow.placed import CPU, tensors_in
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class AutocastRefusal(Rule):
    kind = "autocast-refusal"
    calls = ("torch.nn.functional.binary_cross_entropy",)
    examples = (
        Faulty(
            """
            def step(model, x, y):
                with torch.autocast("cuda"):
                    return nn.BCELoss()(model(x).sigmoid(), y)  # <-
            """
        ),
        Clean(
            """
            def step(model, x, y):
                with torch.autocast("cuda"):
                    logits = model(x)
                    with torch.autocast("cuda", enabled=False):
                        return F.binary_cross_entropy(logits.float().sigmoid(), y)
            """
        ),
    )

    def on_forward(self, event: Forward) -> None:
        if event.module.type == "torch.nn.BCELoss":
            self.on_call(event.call)

    def on_call(self, call: Call) -> None:
        autocast = self.it.world.autocast
        if isinstance(autocast, SourceNode) and all(tensor.device != CPU for tensor in tensors_in(*call.args)):
            self.report(
                call.site,
                "binary_cross_entropy and BCELoss are refused under CUDA's autocast.",
                "Drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss.",
                crash=call.site,
                related={"autocast starts here": autocast},
            )
