"""Watch calls of a function without the program being able to tell."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


def watch(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    """Call `before(caller's frame, *arguments)` and `after(caller's frame, result, *arguments)` around a function.

    A watcher's own errors are dropped, and the wrapper takes its frame out of the program's tracebacks.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return original(*arguments, **keywords)
        if before is not None:
            try:  # noqa: SIM105 - this runs for every attribute of every module, and `suppress` costs three calls
                before(sys._getframe().f_back, *arguments, **keywords)
            except Exception:
                pass
        try:
            result = original(*arguments, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if after is not None:
            try:  # noqa: SIM105
                after(sys._getframe(1), result, *arguments, **keywords)
            except Exception:
                pass
        return result

    # torch.compile tells the methods of nn.Module apart by their code, so each wrapper needs its own.
    watched.__code__ = watched.__code__.replace()  # type: ignore[attr-defined]
    never_compile(watched, or_its_calls=False)
    for watcher in (before, after):
        if watcher is not None:
            never_compile(watcher)
    setattr(owner, name, watched)


def never_compile(function: Callable[..., Any], or_its_calls: bool = True) -> None:
    """After a graph break, torch.compile takes every frame that starts for the user's. Tell it that this one is not."""
    with contextlib.suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if or_its_calls else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def hook(function: Callable[..., None]) -> Callable[..., None]:
    """A function for one of PyTorch's global hooks, as invisible as a watcher."""

    def hooked(*arguments: Any) -> None:
        if not is_dynamo_compiling():
            try:  # noqa: SIM105
                function(sys._getframe(1), *arguments)
            except Exception:
                pass

    never_compile(hooked)
    return hooked


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
