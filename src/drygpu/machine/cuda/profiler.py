"""The profiler accepts CUDA activity, and records the host's side: there are no kernels to time."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd import ProfilerActivity

from drygpu.machine import patch
from drygpu.machine.cuda.compiled import nothing
from drygpu.protocol import records


def install() -> None:
    profiler = torch.autograd.profiler
    activities = torch.autograd._supported_activities
    create, toggle = profiler.profile.__init__, profiler._toggle_collection_dynamic

    def supported() -> set[ProfilerActivity]:
        return activities() | {ProfilerActivity.CUDA}

    @functools.wraps(create)
    def create_for_host(profile: Any, *args: Any, **options: Any) -> None:
        create(profile, *args, **options)
        if getattr(profile, "use_device", None) == "cuda":
            records.write_note(
                "The profiler recorded operators and memory, but no GPU kernels: its times are the CPU's."
            )
            profile.kineto_activities = {ProfilerActivity.CPU}
            profile.profiler_kind = profiler.ProfilerState.KINETO

    patch.replace(torch.autograd, _supported_activities=supported)
    patch.replace(
        profiler,
        _supported_activities=supported,
        _toggle_collection_dynamic=lambda on, which: toggle(on, set(which) - {ProfilerActivity.CUDA}),
    )
    patch.replace(profiler.profile, __init__=create_for_host)
    patch.replace(profiler.emit_nvtx, __enter__=lambda self: self, __exit__=nothing)
