"""With `--batches` all ranks make the same number of steps, so uneven shards show only in the loaders' true lengths."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.reporting import warning
from drygpu.diagnose.source.syntax import called
from drygpu.findings import Finding
from drygpu.protocol.observations import FullLength

_FIX = "Give every rank the same number of batches, as DistributedSampler does, or run the loop under `model.join()`."


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for first in cluster.ranks.values():
        for line, _, groups in first.noted(FullLength).values():
            for members in (members for members in groups if members[0] == first.rank):
                noted = {rank: cluster.ranks[rank].noted(FullLength).get(line) for rank in members}
                lengths = {each.batches: rank for rank, each in noted.items() if each}
                if len(lengths) > 1 and _takes_every_batch(cluster.sources.statement(line)):
                    most, least = max(lengths), min(lengths)
                    message = (
                        f"At full length this loop has {most} batches on rank {lengths[most]} and {least} on rank "
                        f"{lengths[least]}. It communicates after each, so without --batches the ranks hang."
                    )
                    yield warning("uneven-steps", message, line.location(), _FIX, members)


def _takes_every_batch(loop: ast.AST | None) -> bool:
    """A loop that can end early may well end on all ranks together."""
    if not isinstance(loop, ast.For) or any(called(each) in ("zip", "islice") for each in ast.walk(loop.iter)):
        return False
    return not any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(loop))
