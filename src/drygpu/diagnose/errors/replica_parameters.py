"""A DataParallel replica has no parameters of its own, so asking it for the first one fails."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.misplaced import family
from drygpu.findings import Finding
from drygpu.protocol import observations as seen

WHY = "Inside a DataParallel replica, `parameters()` is empty."
FIX = "Take the device or dtype from an input, or name the weight directly, as in `self.linear.weight`."


def explain(failure: Failure) -> Finding | None:
    if not family.replica_device(failure):
        return None
    listed = [
        each
        for each in failure.records_of(seen.ReplicaListing)
        if located(each.event.site) in [frame.location() for frame in failure.user_frames]
    ]
    if failure.type == "StopIteration" or "raised StopIteration" in failure.headline:
        return failure.finding("replica-parameters", WHY, failure.crash, FIX)
    if listed and (failure.type == "IndexError" or "non-empty" in failure.headline):
        return failure.finding("replica-parameters", WHY, located(listed[-1].event.site), FIX)
    return None
