"""Weights in float16 where float32 is needed, or the other way round."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Forward
from drygpu.lint.flow.objects import Optimizer, Scaler
from drygpu.lint.flow.placed import Tensor
from drygpu.lint.flow.values import FALSE
from drygpu.lint.rule import Clean, Faulty, Rule


class DtypeMismatch(Rule):
    kind = "dtype-mismatch"
    calls = (".unscale_", ".step")
    examples = (
        Faulty(
            """
            model = nn.Linear(4, 2).cuda().half()  # <-
            model(torch.randn(3, 4, device="cuda"))
            """
        ),
        Faulty(
            """
            model = nn.Linear(4, 2).to("cuda", torch.float16)  # <-
            optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
            scaler.scale(model(torch.randn(3, 4).cuda().half()).sum()).backward()
            scaler.step(optimizer)
            """
        ),
        Clean(
            """
            model = nn.Linear(4, 2).cuda().half()
            with torch.autocast("cuda"):
                model(torch.randn(3, 4, device="cuda"))
            """
        ),
    )

    def on_call(self, call: Call) -> None:
        optimizer = call.get(0, "optimizer")
        if isinstance(call.receiver, Scaler) and isinstance(optimizer, Optimizer):
            for cast in filter(None, {module.noted("cast") for module in optimizer.modules if module.weighted}):
                if not cast.source.mentions("requires_grad"):  # frozen weights may well be float16
                    self.report(
                        cast,
                        f"{cast.brief} makes the weights float16, and GradScaler refuses float16 gradients.",
                        "Keep trained weights in float32, and let autocast choose the precision.",
                        crash=call.site,
                    )

    def on_forward(self, event: Forward) -> None:
        layer, given = event.module, event.call.get(0)
        cast = layer.noted("cast")
        if not (cast and isinstance(given, Tensor) and given.dtype == "float32"):
            return
        if self.it.world.autocast is FALSE and layer.type.startswith(("torch.nn.Linear", "torch.nn.Conv")):
            self.report(
                cast,
                f"{cast.brief} makes the weights float16, but the input is float32.",
                "Cast the input too, or keep float32 weights and use autocast.",
                crash=event.call.site,
                related={"the input gets its dtype here": given.typed_at},
            )
