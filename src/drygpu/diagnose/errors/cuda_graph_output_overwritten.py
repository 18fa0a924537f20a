"""An output of `torch.compile(mode="reduce-overhead")` is used after the next step has taken its memory."""

from __future__ import annotations

import re

from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding, Location

_ERROR = re.compile(r'accessing (gradient )?tensor output of CUDAGraphs.*?Stack trace: (?:File "(.*)", line (\d+))?')


def explain(failure: Failure) -> Finding | None:
    found = _ERROR.search(failure.headline)
    if found is None:
        return None
    gradient, file, line = found.groups()
    message = (
        f"{'A gradient' if gradient else 'An output'} of this compiled call lies in a CUDA graph's memory. A later "
        "compiled call overwrote it before it was used."
    )
    fix = (
        "To accumulate gradients, set each `p.grad = torch.zeros_like(p)` before the first step, and clear them with "
        "`zero_grad(set_to_none=False)`."
        if gradient
        else "Keep a `.clone()` of the output. If several compiled calls belong to one step, call "
        "`torch.compiler.cudagraph_mark_step_begin()` at the start of each step."
    )
    return failure.finding("cuda-graph-output-overwritten", message, Location(file, int(line)) if file else None, fix)
