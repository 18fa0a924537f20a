"""Memory that a CUDA kernel takes for a moment, where the CPU's kernel takes it from the host."""

from __future__ import annotations

import torch

from drygpu.machine.rules import dtypes
from drygpu.machine.rules.call import Call


def allocate(call: Call) -> None:
    """Take the memory and give it back, so that it counts towards the peak and can run out."""
    if call.dtype in dtypes.COPIED_WIDER.get(call.family, ()) and call["self"].layout == torch.strided:
        wide = call["dtype"] or (torch.int64 if call["out"] is None else call["out"].dtype)
        if wide != call.dtype:
            torch.empty(call["self"].shape, dtype=wide, device=call["self"].device)
