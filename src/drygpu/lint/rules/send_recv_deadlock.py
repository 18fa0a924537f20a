"""Both sides wait to receive before either has sent."""

from __future__ import annotations

from drygpu.lint.flow.events import Divergence
from drygpu.lint.rule import Clean, Faulty, Rule


class SendRecvDeadlock(Rule):
    kind = "send-recv-deadlock"
    examples = (
        Faulty(
            """
            mine, theirs = torch.ones(1, device=device), torch.empty(1, device=device)
            if rank == 0:  # <-
                dist.recv(theirs, 1)
                dist.send(mine, 1)
            else:
                dist.recv(theirs, 0)
                dist.send(mine, 0)
            """,
            on_ranks=True,
        ),
        Clean(
            """
            mine, theirs = torch.ones(1, device=device), torch.empty(1, device=device)
            if rank == 0:
                dist.send(mine, 1)
                dist.recv(theirs, 1)
            else:
                dist.recv(theirs, 0)
                dist.send(mine, 0)
            """,
            on_ranks=True,
        ),
    )

    def on_divergence(self, divergence: Divergence) -> None:
        first, second = ([collective.name for collective in side] for side in divergence.sides)
        is_whole_choice = not any(divergence.exits) and len(divergence.site.conditions()) == 0
        nested = any(len(collective.site.conditions()) > 1 for side in divergence.sides for collective in side)
        if first == second == ["recv", "send"] and is_whole_choice and not nested:
            self.report(
                divergence.site,
                "Every rank receives before it sends, so nothing is ever sent.",
                "Let one side send first, or post both with batch_isend_irecv.",
                crash=divergence.sides[0][0].site,
            )
