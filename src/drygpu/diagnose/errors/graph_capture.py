"""What CUDA refuses while a graph is being captured."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding

# A part of the error, what it means, and the fix.
_REFUSALS = (
    (
        "not permitted when stream is capturing",
        "This line makes the host wait for the GPU, which a CUDA graph cannot capture.",
        "Keep the value on the GPU and read it after `replay()`, or move the line out of the capture.",
    ),
    (
        "during CUDA graph capture unless the CPU tensor is pinned",
        "This line copies between the GPU and ordinary host memory, which a CUDA graph cannot capture.",
        "Copy outside the capture, or use pinned memory and `non_blocking=True`.",
    ),
    (
        "must be captured on a non-default stream",
        "A CUDA graph is captured on the default stream.",
        "Capture inside `with torch.cuda.graph(graph):`, which switches to a side stream.",
    ),
    (
        "Attempting CUDA graph capture of step()",
        "The optimizer counts its steps on the host, so a CUDA graph cannot capture it.",
        "Build the optimizer with `capturable=True`.",
    ),
)


def explain(failure: Failure) -> Finding | None:
    for text, message, fix in _REFUSALS:
        if text in failure.headline:
            return failure.finding("graph-capture", message, failure.crash, fix)
    return None
