"""Each rank decides from its own data whether to go on, so some leave the others waiting in a collective."""

from __future__ import annotations

from drygpu.lint.flow.events import Collective, Divergence, first_for_everyone
from drygpu.lint.questions import one_sided
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class UnevenSteps(Rule):
    kind = "uneven-steps"
    examples = (
        Faulty(
            """
            data = TensorDataset(torch.randn(8, 4))
            model = DDP(nn.Linear(4, 1).to(device))
            for (x,) in DataLoader(data, sampler=DistributedSampler(data)):
                loss = model(x.to(device)).mean()
                if torch.isnan(loss):  # <-
                    continue
                loss.backward()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            torch.manual_seed(rank)
            model = DDP(nn.Linear(4, 1).to(device))
            for step in range(9):
                loss = model(torch.randn(2, 4).to(device)).mean()
                loss.backward()
                score = loss.detach()
                dist.all_reduce(score)
                if score.item() < 0.1:
                    break
            """,
            on_ranks=True,
        ),
    )

    def on_uneven_loop(self, loop: SourceNode, collectives: list[Collective]) -> None:
        if collective := first_for_everyone(collectives):
            self.report(
                loop,
                f"The number of passes depends on the rank, and each pass has {collective.name}.",
                "Give every rank the same number of steps, or train under DistributedDataParallel's join().",
                crash=collective.site,
            )

    def on_divergence(self, divergence: Divergence) -> None:
        if divergence.condition.varies == "data" and (unmatched := one_sided(divergence)):
            collective, _ = unmatched
            self.report(
                divergence.site,
                f"`{divergence.test.brief}` depends on each rank's own data, so some ranks can miss "
                f"{collective.name} while the others wait in it.",
                "Agree first: all_reduce the value, or broadcast the decision from one rank.",
                crash=collective.site,
            )
