"""Whether a rank is blocked when one of its threads is: another might still make the call that everyone waits for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Container
from types import FrameType

from drygpu.machine.nccl.sites import outward
from drygpu.usercode import is_user_file

_VERBS = ("all_", "barrier", "backward", "batch_isend", "broadcast", "gather", "irecv", "isend", "recv", "reduce")
_VERBS += ("scatter", "send", "dist")  # type: ignore[assignment]
_EXITING = ("_shutdown",)


def others_could_post(waiting: Container[int], posters: Container[int], *, for_backward: bool) -> bool:
    """`for_backward`: an autograd thread is among the waiting, and so, in effect, is whoever called backward."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        top = frames.get(thread.ident or 0)
        if top is None or thread.ident in waiting or top.f_code.co_name in _EXITING:
            continue
        if for_backward and top.f_code.co_name == "_engine_run_backward":
            continue
        if _is_idle_worker(top):
            continue
        if thread is threading.main_thread() or thread.ident in posters or _may_communicate(top, thread.daemon):
            return True
    return False


def _is_idle_worker(top: FrameType) -> bool:
    return top.f_code.co_name == "_worker" and top.f_code.co_filename.endswith("futures/thread.py")


def _may_communicate(top: FrameType, daemon: bool) -> bool:
    """Progress bars, loaders and heartbeats have threads too, and must not hide a hang."""
    for frame in outward(top):
        code = frame.f_code
        if "/torch/distributed/" in code.co_filename or getattr(frame.f_code, "co_qualname", "") == "Timer.run":
            return True
        if is_user_file(code.co_filename) and (not daemon or any(name.startswith(_VERBS) for name in code.co_names)):
            return True
    return False
