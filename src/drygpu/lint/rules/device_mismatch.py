"""Two tensors that were each placed on purpose, but on different devices."""

from __future__ import annotations

from drygpu.lint.flow.events import Mismatch
from drygpu.lint.flow.placed import CPU, Tensor
from drygpu.lint.rule import Clean, Faulty, Rule


class DeviceMismatch(Rule):
    kind = "device-mismatch"
    examples = (
        Faulty(
            """
            head = nn.Linear(4, 2).to("cuda:1")
            labels = torch.zeros(3).long().to("cuda:0")  # <-
            F.cross_entropy(head(torch.ones(3, 4, device="cuda:1")), labels)
            """
        ),
        Faulty(
            """
            x = torch.ones(3, 4).cuda()
            guess = nn.Linear(4, 2).cuda()(x).argmax(1).cpu()  # <-
            hits = guess == torch.zeros(3).cuda()
            """
        ),
        Clean(
            """
            torch.cuda.set_device(1)
            torch.ones(3, device="cuda:1") + torch.ones(3).cuda() * torch.ones(3).cuda().sum().cpu()
            """
        ),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        stray, origin = mismatch.stray, mismatch.origin
        if not (isinstance(stray, Tensor) and origin) or origin.holder:
            return
        if stray.device == CPU and origin.how in ("factory", "loader", "weight"):
            return
        if origin.how in ("load", "none"):
            return
        cause = origin.site if stray.device == CPU else stray.site or origin.site
        self.report(
            cause,
            f"{cause.brief} {mismatch.summary}.",
            "Move one of them to the other's device with .to(other.device).",
            crash=mismatch.site,
            related={"it gets its device here": origin.site if origin.site != cause else None},
            group=origin.site,
        )
