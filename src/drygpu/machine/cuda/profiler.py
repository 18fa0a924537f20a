"""The profiler accepts CUDA activity, and records the host's side: there are no kernels to time."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import ProfilerActivity, profiler

from drygpu.machine import patch
from drygpu.machine.cuda.compiled import nothing
from drygpu.protocol import records

_CUDA = {ProfilerActivity.CUDA}


def _record_host_only(caller: object, result: None, profile: Any, *args: Any, **options: Any) -> None:
    if getattr(profile, "use_device", None) == "cuda":
        records.write_note("The profiler recorded operators and memory, but no GPU kernels: its times are the CPU's.")
        profile.kineto_activities = {ProfilerActivity.CPU}
        profile.profiler_kind = profiler.ProfilerState.KINETO


def install() -> None:
    for module in (torch.autograd, profiler):
        patch.wrap(module, "_supported_activities", lambda supported: lambda: supported() | _CUDA)
    patch.wrap(profiler, "_toggle_collection_dynamic", lambda toggle: lambda on, which: toggle(on, set(which) - _CUDA))
    patch.observe(profiler.profile, "__init__", after=_record_host_only)
    patch.replace(profiler.emit_nvtx, __enter__=lambda self: self, __exit__=nothing)
