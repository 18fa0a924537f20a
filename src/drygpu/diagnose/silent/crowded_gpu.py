"""A rank takes memory on another rank's GPU. If torch.load put it there, the kind is load-without-map-location."""

from __future__ import annotations

from collections.abc import Iterator

from drygpu.diagnose.cluster import Cluster, Standing
from drygpu.diagnose.duplicate_gpu import OWN_GPU, SET_DEVICE, chooses_gpu, fixed_index
from drygpu.diagnose.misplaced import spellings
from drygpu.diagnose.reporting import line_of, located, named, sentence, warning
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import argument, called, text, where
from drygpu.findings import Finding, Location
from drygpu.protocol import observations as seen


def warnings(cluster: Cluster) -> Iterator[Finding]:
    intrusions: dict[tuple[Location | None, str, int], list[int]] = {}
    for rank in cluster.ranks.values():
        for gpu, site, how in rank.noted(seen.TouchedGpu).values():
            if site.frames and _belongs_to_another(cluster, rank, gpu):
                intrusions.setdefault((line_of(site), how, gpu), []).append(rank.rank)
    for (cause, way, gpu), ranks in intrusions.items():
        who = sentence(named(ranks, "takes", "take"))
        message = (
            f"{who} memory on GPU {gpu}, which another rank is using. Each process there also costs a CUDA context."
        )
        kind, (fix, related) = "crowded-gpu", _fix(cluster, cluster.ranks[ranks[0]], cause, gpu)
        if way == "load":
            kind, fix = "load-without-map-location", 'Pass map_location="cpu", or this rank\'s device, to torch.load.'
            message = f"torch.load puts tensors back on the GPU that they were saved from. {message}"
        elif way == "object":
            fix = "Move the tensors to the CPU before sending them as objects, or send them with a tensor collective."
            message = f"A pickled tensor arrives on the GPU that its sender had it on. {message}"
        yield warning(kind, message, cause, fix, ranks, related)


def _fix(cluster: Cluster, rank: Standing, cause: Location | None, gpu: int) -> tuple[str, Location | None]:
    """The fix, and the setting or call that it is about. set_device helps only a line that names no GPU."""
    flow = Flow(cluster.sources)
    nodes = cluster.sources.on_line(cause)
    arguments = [given for node in nodes if (given := spellings.device_argument(node, flow))]
    while arguments and called(arguments[0]) == "device" and (inner := argument(arguments[0], 0, "device")):
        arguments[0] = inner
    chosen = next(filter(chooses_gpu, flow.upstream(*arguments)), None)
    set_at = located(next(iter(rank.switched("current device")), None), "set_device is called here")
    if arguments and (chosen is None or fixed_index(chosen) is not None):
        related = where(chosen, "the GPU is chosen here") if chosen else None
        return f"`{text(arguments[0])}` is GPU {gpu} on this rank too. {OWN_GPU}", related
    if set_at:
        return "Put it on this rank's own GPU: this line must come after the call of set_device.", set_at
    return f"Put it on this rank's own GPU. {SET_DEVICE}", None


def _belongs_to_another(cluster: Cluster, rank: Standing, gpu: int) -> bool:
    neighbours = [other for other in cluster.ranks.values() if other.node == rank.node and other is not rank]
    if rank.noted(seen.OwnGpu):
        return gpu not in rank.noted(seen.OwnGpu) and any(gpu in other.noted(seen.OwnGpu) for other in neighbours)
    # On gloo no GPU is a rank's own. Sharing is a fault only if all share GPU 0 while there are enough to go round.
    installed = sum(joined.gpus for joined in rank.noted(seen.Joined).values())
    everyone = all(list(other.noted(seen.TouchedGpu)) == [0] for other in (rank, *neighbours))
    return everyone and len(neighbours) < installed and any(other.rank < rank.rank for other in neighbours)
