"""A hang in the backward pass, because a layer got a gradient on some ranks only."""

from __future__ import annotations

from drygpu.diagnose import skipped_layer
from drygpu.diagnose.cluster import Cluster, Knot
from drygpu.diagnose.hangs import scene
from drygpu.diagnose.reporting import Reason
from drygpu.diagnose.source.flow import Flow
from drygpu.protocol.observations import Ungraded


def explain(cluster: Cluster, knot: Knot) -> Reason | None:
    """A rank that skipped a layer reduces fewer gradients than the others, or under DDP none."""
    if not any(call.site.via.endswith("backward") for call in knot.calls):
        return None
    ranks = [cluster.ranks[member] for member in knot.calls[0].part.channel.members]
    for rank in ranks:
        for key, wrapper, parameters in rank.noted(Ungraded).values():
            notes = [other.noted(Ungraded).get(key) for other in ranks]
            names = [name for name in parameters if not all(note and name in note.parameters for note in notes)]
            if not names:
                continue
            skip = skipped_layer.explain(Flow(cluster.sources), parameters[names[0]], used_elsewhere=True)
            message = f"`{names[0].rpartition('.')[0] or names[0]}` got no gradient on rank {rank.rank}, so {wrapper} "
            message += "there reduces fewer gradients than on another rank."
            fix = "Run the layer on every rank, on an empty batch if need be, or add zero times its output to the loss."
            fix += " Or pass find_unused_parameters=True to DDP." if wrapper == "DDP" else ""
            message = " ".join(filter(None, (message, skip.why, scene.describe(cluster, knot))))
            return Reason(
                "collective-mismatch" if wrapper == "FSDP" else "unused-parameter",
                message,
                skip.cause,
                fix,
                tuple(skip.related),
            )
    return None
