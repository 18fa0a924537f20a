"""An evaluation loop that keeps its results with their graphs, and so every activation of every batch."""

from __future__ import annotations

from drygpu.lint.flow.events import Call
from drygpu.lint.flow.placed import GUESS, Pass, Tensor, tensors_in
from drygpu.lint.flow.values import UNKNOWN
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class OutOfMemory(Rule):
    kind = "out-of-memory"
    severity = "warning"
    calls = (".append", ".backward", "torch.autograd.grad")
    examples = (
        Faulty(
            """
            def validate(loader):
                model, total = nn.Linear(4, 1).cuda().eval(), 0
                for x in loader:
                    total += model(x.cuda()).mean()  # <-
                return total
            """
        ),
        Clean(
            """
            @torch.no_grad()
            def validate(loader):
                model = nn.Linear(4, 1).cuda().eval()
                return [model(x.cuda()).mean() for x in loader]
            """
        ),
    )

    def start(self) -> None:
        self._kept: dict[SourceNode, frozenset[Pass]] = {}

    def on_call(self, call: Call) -> None:
        for tensor in tensors_in(call.receiver if call.name == ".backward" else UNKNOWN, *call.args[:1]):
            if call.name == ".append":
                self.on_accumulation(tensor, call.site)
            else:
                self._kept = {site: graph for site, graph in self._kept.items() if not graph & tensor.graph}

    def on_accumulation(self, tensor: Tensor, site: SourceNode) -> None:
        may_be_indices = tensor.evidence == GUESS  # as in `_, best = scores.max(1)`
        if self.it.loops and not may_be_indices and not self.it.calling and not site.source.mentions("requires_grad"):
            evaluations = (step for step in tensor.graph if step.eval_site and step.outermost)
            graph = frozenset(step for step in evaluations if step.module.on_gpu)
            if graph:
                self._kept[site] = graph

    def on_finish(self) -> None:
        for site in self._kept:
            self.report(
                site,
                f"{site.brief} keeps each batch's autograd graph, so GPU memory grows until the loop ends.",
                "Evaluate under torch.no_grad(): eval() alone does not switch autograd off.",
            )
