"""The only hooks on an optimizer's step. Whatever needs to know of a step listens here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from drygpu.machine import patch
from drygpu.machine.announcement import Announcement
from drygpu.usercode import frames_from

# With the closure that the step was given, or None.
before: Announcement[[Optimizer, object]] = Announcement("the start of an optimizer's step")
# A closure, as Lightning passes, makes the gradients inside the step.
after_closure: Announcement[[Optimizer]] = Announcement("the closure of an optimizer's step")
after: Announcement[[Optimizer]] = Announcement("the end of an optimizer's step")

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__  # torch puts this around every class's `step`


def install() -> None:
    register_optimizer_step_pre_hook(_starting)
    register_optimizer_step_post_hook(_ended)
    patch.never_compile(_starting)
    patch.never_compile(_ended)


def is_nested() -> bool:
    """Whether the running step was called by another one, of a wrapping optimizer or of a subclass."""
    return sum(frame.f_code is _STEP_CODE for frame in frames_from(sys._getframe())) > 1


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def _starting(optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return None
    closure = arguments[1] if len(arguments) > 1 else named.get("closure")
    before(optimizer, closure)
    if not (after_closure.listeners and callable(closure)):
        return None
    if len(arguments) > 1:
        return (arguments[0], _announcing(closure, optimizer), *arguments[2:]), named
    return arguments, {**named, "closure": _announcing(closure, optimizer)}


def _announcing(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    @functools.wraps(closure)
    def announcing() -> Any:
        loss = closure()
        after_closure(optimizer)
        return loss

    return announcing


def _ended(optimizer: Optimizer, arguments: object, named: object) -> None:
    if not is_dynamo_compiling():
        after(optimizer)
