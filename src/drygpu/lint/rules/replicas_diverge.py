"""DistributedDataParallel copies the weights once, when it wraps. A later change on one rank reaches no other."""

from __future__ import annotations

from drygpu.lint.flow.events import Call, Collective, Divergence
from drygpu.lint.flow.placed import Module
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class ReplicasDiverge(Rule):
    kind = "replicas-diverge"
    severity = "warning"
    calls = (".load_state_dict", ".backward")
    examples = (
        Faulty(
            """
            model = DDP(nn.Linear(4, 1).to(device))
            if rank == 0:
                model.module.load_state_dict(torch.load("best.pt", map_location="cpu"))  # <-
            model(torch.ones(2, 4, device=device)).sum().backward()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            net = nn.Linear(4, 1).to(device)
            if rank == 0:
                net.load_state_dict(torch.load("best.pt", map_location="cpu"))
            DDP(net)(torch.ones(2, 4, device=device)).sum().backward()
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._loaded: list[tuple[Module, SourceNode]] = []  # each load into a wrapped model, with the wrapper
        self._one_sided: dict[Module, SourceNode] = {}

    def on_divergence(self, divergence: Divergence) -> None:
        node = divergence.site.node
        for wrapper, site in self._loaded if divergence.condition.varies == "rank" and not node.orelse else ():
            if node in site.ancestors():
                self._one_sided[wrapper] = site

    def on_collective(self, collective: Collective) -> None:
        if collective.name != "barrier":  # it may be what shares the new weights
            self._one_sided.clear()

    def on_call(self, call: Call) -> None:
        if call.name == ".load_state_dict" and isinstance(call.receiver, Module) and (wrapper := call.receiver.ddp):
            self._loaded.append((wrapper, call.site))
            self._one_sided.pop(wrapper, None)
        for step in call.graph:
            if site := self._one_sided.get(step.module):
                self.report(
                    site,
                    "Only some ranks load these weights, after the model was wrapped, so the ranks drift apart.",
                    "Load them on every rank, or before wrapping the model.",
                    related={"the model is wrapped here": step.module.site},
                )
