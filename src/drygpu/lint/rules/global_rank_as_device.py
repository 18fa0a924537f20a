"""The global rank counts across machines, but GPUs are numbered within each."""

from __future__ import annotations

import ast

from drygpu.lint.flow.values import Rank
from drygpu.lint.rule import Clean, Faulty, Rule
from drygpu.lint.source import SourceNode


class GlobalRankAsDevice(Rule):
    kind = "global-rank-as-device"
    severity = "warning"
    examples = (
        Faulty(
            """
            dist.init_process_group("nccl")
            torch.cuda.set_device(dist.get_rank())  # <-
            """
        ),
        Faulty(
            """
            def worker(gpu, node, per_node):
                rank = node * per_node + gpu
                dist.init_process_group("nccl", rank=rank)
                return torch.device(f"cuda:{rank}")  # <-

            torch.multiprocessing.spawn(worker, args=(1, 2))
            """
        ),
        Clean(
            """
            dist.init_process_group("nccl")
            torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
            """
        ),
    )

    def on_rank_as_device(self, rank: Rank, site: SourceNode) -> None:
        is_same_line = rank.site and rank.site.node.lineno == site.node.lineno
        is_only_tested = site.enclosing(ast.Assert, ast.Compare)
        if rank.scope == "global" and not is_only_tested and self.it.world.rank_is_local is not True:
            self.report(
                site,
                f"{site.brief} takes the GPU's number from the global rank. On a second machine there is no such GPU.",
                'Use the local rank: int(os.environ["LOCAL_RANK"]).',
                related={"the rank comes from here": None if is_same_line else rank.site},
                group=rank.site,
            )
