"""Ranks make different collectives at the same point."""

from __future__ import annotations

import ast

from drygpu.lint.flow.events import Collective, Divergence
from drygpu.lint.flow.values import Rank
from drygpu.lint.questions import unconditional_collectives
from drygpu.lint.rule import Clean, Faulty, Rule


class CollectiveMismatch(Rule):
    kind = "collective-mismatch"
    examples = (
        Faulty(
            """
            value = torch.ones(1, device=device)
            if rank == 0:  # <-
                dist.reduce(value, 0)
            else:
                dist.all_reduce(value)
            """,
            on_ranks=True,
        ),
        Faulty("dist.broadcast(torch.ones(1, device=device), src=rank)  # <-", on_ranks=True),
        Clean(
            """
            value = torch.ones(1, device=device)
            if rank == 0:
                dist.gather(value, [value, value])
            else:
                dist.gather(value)
                print("sent")
            """,
            on_ranks=True,
        ),
    )

    def on_divergence(self, divergence: Divergence) -> None:
        first, second = unconditional_collectives(divergence)
        if first and second and set(first) != set(second):
            self.report(
                divergence.site,
                f"Some ranks call {', '.join(first)} where the others call {', '.join(second)}.",
                "Make the same collectives on every rank.",
                crash=divergence.sides[0][0].site,
            )

    def on_collective(self, collective: Collective) -> None:
        if collective.call and collective.everyone and collective.name in ("broadcast", "reduce"):
            root = collective.call.get(1, "src", "dst")
            asked = root.site if isinstance(root, Rank) and root.scope == "global" else None
            if asked and isinstance(asked.node, ast.Call) and not (collective.site.conditions() or self.it.callers()):
                message = f"Every rank names itself as the root of this {collective.name}."
                self.report(collective.site, message, "Pass the same root on every rank.", crash=collective.site)
