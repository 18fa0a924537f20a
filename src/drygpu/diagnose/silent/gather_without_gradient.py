"""A collective whose result reaches the loss, while no gradient goes back through it."""

from __future__ import annotations

from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.reporting import line_of, warning
from drygpu.findings import Finding
from drygpu.protocol.observations import CutGradient, Gradients


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for rank in cluster.ranks.values():
        for cut in rank.noted(CutGradient).values():
            if effect := _effect(cluster, rank.rank, cut):
                message = (
                    f"A tensor that needs a gradient goes through {cut.call}, which passes none between the ranks, "
                    f"and the result reaches the loss. {effect}"
                )
                fix = (
                    f"Use torch.distributed.nn.functional.{cut.call}, which has a backward pass. If no gradient is "
                    "wanted here, detach the tensor first."
                )
                related = line_of(cut.backward, "the backward pass starts here")
                yield warning("gather-without-gradient", message, line_of(cut.site), fix, cut.members, related)


def _effect(cluster: Cluster, rank: int, cut: CutGradient) -> str | None:
    """None if a rank's own part of the gradient may be all that it needs, as in tensor parallelism."""
    if not cut.keeps_own:
        return "So the layers that made the tensor learn nothing from it."
    peers = (cluster.ranks[each].noted(CutGradient).get(cut.key) for each in cut.members if each in cluster.ranks)
    losses = {each.loss for each in peers if each} - {None}
    averaged = (set(each.members) for each in cluster.ranks[rank].noted(Gradients).values())
    if len(losses) > 1:
        return "The ranks' losses differ, and this rank's tensor gets no gradient from those of the others."
    if any(group.issuperset(cut.members) for group in averaged):
        return (
            "Each rank keeps only the gradient of its own part, and these are averaged where they should be added: "
            f"what flows through this tensor is 1/{len(cut.members)} of what one GPU would compute."
        )
    return None
