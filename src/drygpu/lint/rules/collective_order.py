"""Ranks make the same collectives in different orders. NCCL pairs them by order alone."""

from __future__ import annotations

from drygpu.lint.flow.events import Divergence
from drygpu.lint.questions import unconditional_collectives
from drygpu.lint.rule import Clean, Faulty, Rule


class CollectiveOrder(Rule):
    kind = "collective-order"
    examples = (
        Faulty(
            """
            value = torch.ones(1, device=device)
            if rank == 0:  # <-
                dist.broadcast(value, 0)
                dist.all_reduce(value)
            else:
                dist.all_reduce(value)
                dist.broadcast(value, 0)
            """,
            on_ranks=True,
        ),
        Clean(
            """
            value = torch.ones(1, device=device)
            if rank == 0:
                dist.broadcast(value, 0)
                dist.all_reduce(value)
            else:
                dist.broadcast(value, 0)
                dist.all_reduce(value)
            """,
            on_ranks=True,
        ),
    )

    def on_divergence(self, divergence: Divergence) -> None:
        first, second = unconditional_collectives(divergence)
        if first != second and sorted(first) == sorted(second):
            self.report(
                divergence.site,
                f"Some ranks call {', '.join(first)} and the others {', '.join(second)}. NCCL pairs them in order.",
                "Make the calls in one order, outside the test.",
                crash=divergence.sides[0][0].site,
            )
