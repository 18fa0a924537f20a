"""DeepSpeed compiles its operators with nvcc when they are first used. Its fused Adam and Lion have stand-ins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from drygpu.machine import patch, unsupported
from drygpu.protocol import records

_RULES = {"fused_adam": "adam", "fused_lion": "lion"}


def _without_nvcc(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_or_stand_in(builder: Any, *args: Any, **options: Any) -> Any:
        if rule := _RULES.get(builder.name):
            from drygpu.machine.libraries import fused_steps

            records.write_note(f"DeepSpeed's {builder.name} was drygpu's stand-in, which computes in plain PyTorch.")
            return SimpleNamespace(**{f"multi_tensor_{rule}": fused_steps.for_lists(rule)})
        if any(source.endswith(".cu") for source in builder.sources()):
            unsupported.refuse(f"DeepSpeed's CUDA operator {builder.name}")
        return load(builder, *args, **options)

    return load_or_stand_in


def install() -> None:
    patch.when_imported(
        "deepspeed.ops.op_builder.builder", lambda module: patch.wrap(module.OpBuilder, "load", _without_nvcc)
    )
