"""Training through the model inside DistributedDataParallel, which then never averages the gradients."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import DDP
from drygpu.lint.rule import Clean, Faulty, Rule

# The program averages the gradients itself, or wants those of an input and not of the weights.
_HANDLES_GRADIENTS = r"all_reduce\(.*grad|requires_grad_?\(?\s*=?\s*True\)?\s*\n.*\.grad"


class ForwardBypassesDdp(Rule):
    kind = "forward-bypasses-ddp"
    severity = "warning"
    calls = (".backward",)
    examples = (
        Faulty(
            """
            model = DDP(nn.Linear(4, 1).to(device))
            model.module(torch.ones(2, 4, device=device)).sum().backward()  # <-
            """,
            on_ranks=True,
        ),
        Clean(
            """
            model, x = DDP(nn.Linear(4, 4).to(device)), torch.ones(2, 4, device=device)
            with torch.no_grad():
                target = model.module(x)
            F.mse_loss(model(x), target).backward()
            """,
            on_ranks=True,
        ),
    )

    def on_call(self, call: Call) -> None:
        if any(step.module.type == DDP for step in call.graph):
            return  # a wrapped model is being trained, and others may be only part of its loss, as in a GAN
        for step in call.graph:
            wrapper = step.module.ddp
            is_trained = step.outermost and not step.eval_site and (step.module.has_weights() or step.module.opaque)
            if wrapper and wrapper.type == DDP and is_trained and not call.site.source.mentions(_HANDLES_GRADIENTS):
                self.report(
                    step.site,
                    f"{step.site.brief} runs the model without its DistributedDataParallel, so the "
                    "gradients are not averaged and the ranks drift apart.",
                    "Call the wrapper itself for every pass that is trained on.",
                    related={"the model is wrapped here": wrapper.site, "the backward pass is here": call.site},
                )
