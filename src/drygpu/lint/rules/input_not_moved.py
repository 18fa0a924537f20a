"""A batch that reaches a model or a loss on the GPU while it is still on the CPU."""

from __future__ import annotations

from drygpu.lint.flow.events import Mismatch
from drygpu.lint.questions import is_model_input
from drygpu.lint.rule import Clean, Faulty, Rule


class InputNotMoved(Rule):
    kind = "input-not-moved"
    examples = (
        Faulty(
            """
            model = nn.Linear(4, 2).cuda()
            for x, y in DataLoader(TensorDataset(torch.ones(8, 4), torch.zeros(8).long())):  # <-
                x = x.cuda()
                F.cross_entropy(model(x), y)
            """
        ),
        Faulty(
            """
            model = nn.Sequential(nn.Linear(4, 2)).to("cuda")
            sample = torch.randn(1, 4)  # <-
            model(sample)
            """
        ),
        Clean("nn.DataParallel(nn.Linear(4, 2).cuda())(torch.randn(8, 4))"),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = mismatch.origin
        if origin and is_model_input(self.it, mismatch):
            what = f"A tensor from {origin.site.brief}" if origin.how == "loader" else origin.site.brief
            self.report(
                origin.site,
                f"{what} {mismatch.summary}.",
                "Move it first: x = x.to(device). drygpu.place(batch, device) moves a whole batch.",
                crash=mismatch.site,
            )
