"""Two tensors that were each placed on purpose, but on different devices."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Mismatch, Placement
from drygpu.lint.flow.placed import CPU, Module, Tensor
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode, last_name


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
        Faulty(
            """
            labels = torch.zeros(3, 1).long().to("cuda:1")
            rows = torch.zeros(3, 4, device="cuda")  # <-
            rows.scatter_(1, labels, 1.0)
            """
        ),
        Clean(
            """
            torch.cuda.set_device(1)
            torch.ones(3, device="cuda:1") + torch.ones(3).cuda() * torch.ones(3).cuda().sum().cpu()
            """
        ),
    )

    _bare: frozenset[SourceNode | None] = frozenset()  # the places that say "cuda" and name no GPU

    def on_placement(self, placement: Placement) -> None:
        if placement.bare and not isinstance(placement.subject, Module):
            self._bare |= {placement.site}

    def on_mismatch(self, mismatch: Mismatch) -> None:
        stray, origin = mismatch.stray, mismatch.origin
        if not (isinstance(stray, Tensor) and origin) or origin.holder:
            return
        if origin.how in ("load", "none") or (stray.device == CPU and origin.how in ("factory", "loader", "weight")):
            return  # other rules name these causes
        placed = mismatch.other.placed_at
        if placed and placed in self._bare and origin.site not in self._bare and stray.on_gpu:
            message = f"{placed.brief} is on the current GPU, {mismatch.other.device}, but meets {stray.device}."
            self.report(placed, message, "Put it on the device of the tensor that it meets.", crash=mismatch.site)
            return
        if stray.device == CPU and origin.how == "move" and _is_collected(origin.site):
            message = f"{origin.site.brief} is kept on the CPU, and this line lets it meet {mismatch.other.device}."
            related: dict[str, SourceNode | None] = {"it is moved to the CPU here": origin.site}
            self.report(mismatch.site, message, "Bring the two to one device.", related=related, group=origin.site)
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


def _is_collected(move: SourceNode) -> bool:
    """Whether a move's result is appended to a list, which is how results are taken off a GPU on purpose."""
    call = move.enclosing(ast.Call)
    return call is not None and move.node in call.args and last_name(call.func) == "append"
