"""CUDA's autocast refuses binary cross entropy on probabilities."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.findings import Finding


def explain(failure: Failure) -> Finding | None:
    if "unsafe to autocast" not in failure.headline:
        return None
    loss = failure.instance("BCELoss")
    message = (
        "Autocast on a GPU refuses binary cross entropy on probabilities, "
        "whose gradient does not fit in half precision."
    )
    fix = "Drop the sigmoid and use `BCEWithLogitsLoss`, or compute the loss in float32 outside the autocast block."
    return failure.finding("autocast-refusal", message, located(loss.made if loss else None) or failure.crash, fix)
