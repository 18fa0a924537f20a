"""Every rank trains on the same batches, so more GPUs add nothing."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.modules import DDP
from drygpu.lint.flow.objects import Dataset, Loader
from drygpu.lint.flow.values import FALSE, constant, is_none
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class IdenticalBatches(Rule):
    kind = "identical-batches"
    severity = "warning"
    calls = (".backward",)
    examples = (
        Faulty(
            """
            from torchvision.datasets import MNIST

            model = DDP(nn.Linear(28, 1).to(device))
            for x, y in DataLoader(MNIST("data")):  # <-
                model(x.to(device)).sum().backward()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            torch.manual_seed(rank)
            model = DDP(nn.Linear(4, 1).to(device))
            for (x,) in DataLoader(TensorDataset(torch.randn(8, 4))):
                model(x.to(device)).sum().backward()
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._loader: Loader | None = None  # the latest one to be iterated, if all ranks get the same from it
        self._outer_loops = 0  # how many loops were running when that began

    def on_epoch(self, loader: Loader, site: SourceNode) -> None:
        made, dataset = loader.call, loader.attributes["dataset"]
        unshuffled = constant(made.get(2, "shuffle") or FALSE) is False or self.it.world.seeded_by_rank is False
        whole = is_none(made.get(3, "sampler")) and is_none(made.get(4, "batch_sampler"))
        same = isinstance(dataset, Dataset) and dataset.same_everywhere
        self._loader = loader if unshuffled and whole and same else None
        self._outer_loops = len(self.it.loops)

    def on_call(self, call: Call) -> None:
        trains_alike = any(step.module.type == DDP for step in call.graph) and not call.receiver.varies
        if self._loader and len(self.it.loops) > self._outer_loops and trains_alike:
            self.report(
                self._loader.site,
                "This DataLoader gives every rank the same batches, so the ranks repeat each other's work.",
                "Pass sampler=DistributedSampler(dataset).",
                related={"they are trained on here": call.site},
            )
