"""A collective that only some ranks reach, because of a test on the rank."""

from __future__ import annotations

import re
from collections import defaultdict

from drygpu.idioms import BARRIERS, RANK_WORDS
from drygpu.lint.flow.definitions import Function
from drygpu.lint.flow.events import Collective, Divergence, first_for_everyone
from drygpu.lint.questions import one_sided
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode

_PAIRED = (*BARRIERS, "wait_for_everyone")


class CollectiveOnSomeRanks(Rule):
    kind = "collective-on-some-ranks"
    examples = (
        Faulty(
            """
            def log(loss):
                dist.all_reduce(loss)
                print(loss.item())

            if rank == 0:  # <-
                log(torch.ones(1, device=device))
            """,
            on_ranks=True,
        ),
        Faulty(
            """
            def save(accelerator, model):
                if not accelerator.is_main_process:  # <-
                    return
                accelerator.wait_for_everyone()
            """
        ),
        Clean(
            """
            if rank != 0:
                dist.barrier()
            print("the first rank goes first")
            if rank == 0:
                dist.barrier()
            """,
            on_ranks=True,
        ),
        Clean(
            """
            value, pair = torch.ones(1, device=device), dist.new_group([0, 1])
            if rank == 0:
                dist.broadcast(value, 0)
                dist.send(value, 1)
            else:
                dist.broadcast(value, 0)
                dist.recv(value, 0)
            if rank < 2:
                dist.all_reduce(value, group=pair)
            """,
            on_ranks=True,
        ),
    )

    def start(self) -> None:
        self._unmatched: list[tuple[Divergence, Collective, str]] = []

    def on_divergence(self, divergence: Divergence) -> None:
        if divergence.condition.varies == "rank" and (unmatched := one_sided(divergence)):
            collective, side = unmatched
            self._unmatched.append((divergence, collective, f"{side} {divergence.test.code}"))

    def on_one_rank_only(self, function: Function, collectives: list[Collective]) -> None:
        if collective := first_for_everyone(collectives):
            self.report(
                function.site,
                f"{function.name} runs on one rank only, which then waits in {collective.name} forever.",
                "Make the call on every rank, outside this function.",
                crash=collective.site,
            )

    def on_finish(self) -> None:
        callers = defaultdict(set)
        for _, collective, ranks in self._unmatched:
            callers[collective.name].add(ranks)
        for divergence, collective, _ in self._unmatched:
            # The other ranks may make the same call under a test of their own.
            has_partner = len(callers[collective.name]) > 1
            if has_partner or (collective.name in _PAIRED and _has_partner_elsewhere(divergence.site, collective.name)):
                continue
            self.report(
                divergence.site,
                f"Only some ranks reach {collective.name}, depending on `{divergence.test.brief}`. "
                "They wait there forever.",
                "Let every rank make the call, and keep only the printing or saving under the test."
                if not collective.name.startswith("DDP")
                else "Run model.module here, which does not communicate.",
                crash=collective.site,
            )


def _has_partner_elsewhere(site: SourceNode, name: str) -> bool:
    """Whether the file has the other half of "the first rank goes first": the same barrier for the other ranks."""
    tests = site.source.whole.cached(_tests_before, name)
    own = site.source.lines[site.node.lineno - 1]
    return any(test not in own for test in tests) and (len(tests) > 1 or not site.node.orelse)


def _tests_before(file: SourceNode, name: str) -> set[str]:
    return set(re.findall(rf"\bif (.*(?:{RANK_WORDS}|first).*):\s*\n.*\b{name}\(", file.lines))
