"""A DistributedSampler shuffles in the same way every epoch, unless it is told the epoch."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.objects import DistributedSampler, Loader
from drygpu.lint.flow.placed import Object
from drygpu.lint.flow.values import FALSE
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class SamplerWithoutSetEpoch(Rule):
    kind = "sampler-without-set-epoch"
    severity = "warning"
    calls = (".set_epoch",)
    examples = (
        Faulty(
            """
            data = TensorDataset(torch.arange(8))
            loader = DataLoader(data, sampler=DistributedSampler(data))  # <-
            for epoch in range(3):
                for batch in loader:
                    print(batch)
            """,
            on_ranks=True,
        ),
        Clean(
            """
            data = TensorDataset(torch.arange(8))
            loader = DataLoader(data, sampler=DistributedSampler(data))
            fixed = DataLoader(data, sampler=DistributedSampler(data, shuffle=False))
            for epoch in range(3):
                loader.sampler.set_epoch(epoch)
                print(list(loader), list(fixed))
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._repeated: dict[Object, tuple[SourceNode, SourceNode]] = {}
        self._epoch_is_set = False

    def on_call(self, call: Call) -> None:
        self._epoch_is_set = True

    def on_epoch(self, loader: Loader, site: SourceNode) -> None:
        sampler = loader.attributes["sampler"]
        if not (isinstance(sampler, DistributedSampler) and self.it.loops):
            return
        outside = self.it.loops[-1].node not in sampler.site.ancestors()
        if sampler.shuffles and outside and self.it.world.grad is not FALSE:
            self._repeated.setdefault(sampler, (site, self.it.loops[-1]))

    def on_finish(self) -> None:
        for sampler, (site, epochs) in () if self._epoch_is_set else self._repeated.items():
            is_set_in_unfollowed_code = any(place.source.mentions(r"set_epoch\(") for place in (site, epochs))
            if not is_set_in_unfollowed_code and "escaped" not in sampler.state:
                self.report(
                    sampler.site,
                    "Nothing calls set_epoch on this DistributedSampler, so every epoch has the same order and shares.",
                    "Call sampler.set_epoch(epoch) at the start of each epoch.",
                    related={"an epoch starts here": site},
                )
