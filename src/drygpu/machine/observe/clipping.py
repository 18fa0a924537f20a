"""`clip_grad_norm_` on gradients of which each rank has only a part."""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

from torch.nn.utils import clip_grad

from drygpu import usercode
from drygpu.findings import Finding
from drygpu.machine import patch
from drygpu.machine.observe import layouts
from drygpu.protocol import records

_FSDP_FIX = "Call the FSDP model's own method, model.clip_grad_norm_(max_norm), which sums the norms over the ranks."
_PIPELINE_FIX = (
    "Take torch.nn.utils.get_total_norm of this stage's gradients, all_reduce its square over the stages, and give "
    "the root of that to torch.nn.utils.clip_grads_with_norm_."
)


def install() -> None:
    # Programs import clip_grad_norm_ by name, so the function that it calls is watched in its place.
    patch.observe(clip_grad, "_clip_grads_with_norm_", before=_clipping)


def _clipping(caller: FrameType, parameters: Any, max_norm: Any, *rest: Any, **named: Any) -> None:
    if caller.f_code.co_name != "clip_grad_norm_" or (isinstance(max_norm, float) and math.isinf(max_norm)):
        return  # the program has brought its own norm, or only measures this one
    line = usercode.user_line()
    if len(parameters) < 1 or not records.is_new("clipping", line):
        return
    given, staged = set(map(id, parameters)), layouts.stage_parameters()
    if given & layouts.fsdp_shards():
        part, fix = "shard", _FSDP_FIX
    elif staged and staged <= given:  # clipping some layers alone is a choice
        part, fix = "pipeline stage", _PIPELINE_FIX
    else:
        return
    message = (
        f"clip_grad_norm_ sees only this rank's {part} of the gradients. Its norm is smaller than the whole model's, "
        "so the gradients are clipped too little, and by another factor on each rank."
    )
    records.write_finding(Finding("clip-by-local-norm", "warning", message, line, fix=fix))
