"""Keeps a backward pass on the caller's thread if it runs no code that would notice. See csrc/backward.cpp."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from drygpu.machine import core, patch


def install() -> None:
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(outputs: Sequence[Any], *arguments: Any, **named: Any) -> Any:
        kept = False
        try:
            kept = len(outputs) == 1 and bool(arguments) and _keep_here(outputs[0], arguments[0])
            return original(outputs, *arguments, **named)
        except BaseException as error:
            patch.hide_own_frames(error)
            raise
        finally:
            if kept:
                core.native.end_kept_backward()

    patch.never_compile(run_backward, or_its_calls=False)
    for module in (torch.autograd, torch.autograd.graph):
        patch.replace(module, _engine_run_backward=run_backward)


@core.untraced
def _keep_here(output: Any, gradients: Sequence[Any]) -> bool:
    if {type(output), *map(type, gradients)} != {torch.Tensor}:
        return False
    with torch._C.DisableTorchFunction():
        return core.native.try_keep_backward(output._cdata)
