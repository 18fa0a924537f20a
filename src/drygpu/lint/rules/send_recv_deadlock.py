"""Both sides wait to receive before either has sent."""

from __future__ import annotations

from drygpu.idioms import POINT_TO_POINT
from drygpu.lint.flow.events import Collective, Divergence
from drygpu.lint.questions import is_distributed, is_guarded_by
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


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
        Faulty(
            """
            mine, theirs = torch.ones(1, device=device), torch.empty(1, device=device)
            dist.recv(theirs, (rank - 1) % 2)  # <-
            dist.send(mine, (rank + 1) % 2)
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

    def start(self) -> None:
        self._ranks_differ = False
        self._exchanges: list[Collective] = []

    def on_collective(self, collective: Collective) -> None:
        """Report a `recv` and then a `send` that every rank runs, as in a ring."""
        exchanges = self._exchanges
        if collective.name in POINT_TO_POINT:
            exchanges.append(collective)
        if [each.name for each in exchanges[:3]] != ["recv", "send"] or collective is not exchanges[1]:
            return
        places = (*(each.site for each in exchanges), *self.it.callers())
        is_tested = any(is_guarded_by(place, "^(?!__name__)") for place in places)
        has_left = self._ranks_differ or any(frame.divergences for frame in self.it.frames)
        if not (is_tested or has_left or collective.site.source.mentions(r"Process\(")) and is_distributed(self.it):
            self._report(exchanges[0].site, exchanges[0].site)

    def on_divergence(self, divergence: Divergence) -> None:
        self._ranks_differ = True
        first, second = ([collective.name for collective in side] for side in divergence.sides)
        is_whole_choice = not any(divergence.exits) and not divergence.site.conditions()
        nested = any(len(collective.site.conditions()) > 1 for side in divergence.sides for collective in side)
        if first == second == ["recv", "send"] and is_whole_choice and not nested:
            self._report(divergence.site, divergence.sides[0][0].site)

    def _report(self, cause: SourceNode, crash: SourceNode) -> None:
        message = "Every rank receives before it sends, so nothing is ever sent."
        self.report(cause, message, "Let one side send first, or post both with batch_isend_irecv.", crash=crash)
