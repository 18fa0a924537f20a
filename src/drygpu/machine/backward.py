"""The only wrapper around a backward pass.

It announces the pass, and keeps it on the caller's thread if it runs no Python code. See csrc/backward.cpp.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from drygpu.machine import core, patch
from drygpu.machine.announcement import Announcement

# Both are for `backward`, and not for `torch.autograd.grad`. The first has the tensors that the pass starts from.
before: Announcement[[Sequence[Any]]] = Announcement("the start of a backward pass")
after: Announcement[[]] = Announcement("the end of a backward pass")


def is_running() -> bool:
    """Whether this thread is inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def install() -> None:
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(outputs: Sequence[Any], *arguments: Any, **named: Any) -> Any:
        kept, accumulates = False, named.get("accumulate_grad")
        if accumulates and before.listeners:
            before(outputs)
        try:
            kept = len(outputs) == 1 and bool(arguments) and _keep_here(outputs[0], arguments[0])
            result = original(outputs, *arguments, **named)
        except BaseException as error:
            patch.hide_own_frames(error)
            raise
        finally:
            if kept:
                core.native.end_kept_backward()
        if accumulates and after.listeners:
            after()
        return result

    patch.never_compile(run_backward, or_its_calls=False)
    for module in (torch.autograd, torch.autograd.graph):
        patch.replace(module, _engine_run_backward=run_backward)


@core.untraced
def _keep_here(output: Any, gradients: Sequence[Any]) -> bool:
    if {type(output), *map(type, gradients)} != {torch.Tensor}:
        return False
    with torch._C.DisableTorchFunction():
        return core.native.try_keep_backward(output._cdata)
