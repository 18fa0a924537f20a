"""A DistributedSampler deals the same order in every epoch."""

from __future__ import annotations

from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster
from drygpu.diagnose.reporting import line_of, warning
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import Loop, called, enclosing, where
from drygpu.findings import Finding
from drygpu.protocol.observations import SameOrder


def warnings(cluster: Cluster) -> Iterator[Finding]:
    for place in dict.fromkeys(place for rank in cluster.ranks.values() for place in rank.noted(SameOrder)):
        ranks = [rank for rank in cluster.ranks.values() if place in rank.noted(SameOrder)]
        _, site, epoch = ranks[0].noted(SameOrder)[place]
        statements = cluster.sources.statements(site)
        epochs = next((above for each in statements for above in enclosing(each) if isinstance(above, Loop)), None)
        cause = where(epochs, "each epoch starts here") if epochs else line_of(site)
        nodes = Flow(cluster.sources).upstream(*cluster.sources.on_line(place))
        samplers = [where(node, "the sampler") for node in nodes if called(node) == "DistributedSampler"][:1]
        message = (
            f"The DistributedSampler is still at epoch {epoch} when it is used again, so every epoch has the same "
            "batches in the same order, and each rank the same share of the data."
        )
        calls = [where(call, "set_epoch is called here") for call in cluster.sources.calls("set_epoch")]
        fix = "Call sampler.set_epoch(epoch) at the start of each epoch."
        if calls:
            fix = "set_epoch must run on this loader's sampler, before each epoch and with a new number each time."
        related = (line_of(site, "the loader is used here"), *samplers, *calls[:3])
        yield warning("sampler-without-set-epoch", message, cause, fix, (rank.rank for rank in ranks), *related)
