"""Two tensors that were each placed on purpose, but on different devices."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Mismatch, Placement
from drygpu.lint.flow.placed import CPU, Module, Tensor
from drygpu.lint.questions import stray_origin
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import Site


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

    def start(self) -> None:
        self._placed_in_forward: set[Site] = set()

    def on_placement(self, placement: Placement) -> None:
        is_named = (
            placement.written is None
            or not ast.unparse(placement.written).endswith(".device")
            or bool(self.it.replicating)
        )
        if self.it.calling and is_named:
            self._placed_in_forward.add(placement.site)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        stray, origin = mismatch.stray, stray_origin(mismatch)
        if not (isinstance(stray, Tensor) and origin) or origin.holder:
            return
        if stray.device == CPU and origin.how in ("factory", "loader", "weight"):
            return
        if origin.how in ("load", "none"):
            return
        if origin.site in self._placed_in_forward and not _has_layers_apart(self.it.calling):
            return  # hardcoded-device's
        cause = origin.site if stray.device == CPU else stray.site or origin.site
        self.report(
            cause,
            f"{cause.brief} {mismatch.summary}.",
            "Move one of them to the other's device with .to(other.device).",
            crash=mismatch.site,
            related={"it gets its device here": origin.site if origin.site != cause else None},
            group=origin.site,
        )


def _has_layers_apart(calling: list[Module]) -> bool:
    return len({part.device for module in calling[:1] for part in module.tree() if part.weighted}) > 1
