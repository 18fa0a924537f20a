"""Where in the user's program a call is made, and the values there that may explain why ranks diverge."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from types import FrameType
from typing import Any

import torch

from drygpu.protocol.site import Caller, CallStack, Site
from drygpu.usercode import frames_from, is_user_file, variables_of

_OWN = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = (
    "distributed_c10d.py",
    "c10d_logger.py",
    "_ops.py",
    "contextlib.py",
    "eval_frame.py",
    "threading.py",
    "overrides.py",
)
_WRAPPERS = {"_call_impl", "_wrapped_call_impl", "inner", "wrapper", "wrapped", "decorate_context", "decorate_autocast"}
_MOST_VALUES = 200  # of one frame or object, so that a module with many globals does not make a large message
_LABEL_FRAMES = 3  # a loop's key is in the function that communicates, or a helper or two above it
_LONGEST_LABEL = 100  # characters; a longer string is data and not a name


class Stack:
    """This thread's frames. An autograd thread works for the thread that called backward, so it gets those too."""

    def __init__(self) -> None:
        # Without drygpu's own frames: one that held this object would be a cycle, and keep the program's tensors alive.
        frames = [frame for frame in frames_from(sys._getframe(1)) if not frame.f_code.co_filename.startswith(_OWN)]
        if not is_python_thread():
            callers = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
            frames += frames_from(next((top for top in callers if top.f_code.co_name == "_engine_run_backward"), None))
        self._frames = frames
        self.user = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]  # innermost first
        self._below = frames[: frames.index(self.user[0])] if self.user else frames

    @property
    def lines(self) -> tuple[Site, ...]:
        return tuple(Site(frame.f_code.co_filename, frame.f_lineno) for frame in self.user)

    @property
    def via(self) -> str:
        """The outermost library function below the user's line. Empty if that line calls torch.distributed itself."""
        for frame in reversed(self._below):
            code = frame.f_code
            if not code.co_filename.endswith(_PLUMBING) and code.co_name not in _WRAPPERS:
                return getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        return ""

    @property
    def from_python(self) -> bool:
        """Whether the Work goes to Python, where its wait() can be seen, and not to torch's C++."""
        if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
            return False
        return bool(self._frames) and self._frames[0].f_code.co_filename.endswith("distributed_c10d.py")

    def passes_through(self, path: str) -> bool:
        return any(path in frame.f_code.co_filename for frame in self._frames)

    def is_inside(self, path: str) -> bool:
        """Whether a frame below the user's innermost line is in a file whose path contains `path`."""
        return any(path in frame.f_code.co_filename for frame in self._below)

    def site(self, *, values: bool = True) -> CallStack:
        frames = (
            Caller(site, frame.f_code.co_name, _values(frame) if values else {})
            for site, frame in zip(reversed(self.lines), reversed(self.user), strict=True)
        )
        below = (frame.f_code for frame in reversed(self._below))
        entry = next((code.co_name for code in below if code.co_filename.endswith("distributed_c10d.py")), "")
        return CallStack(tuple(frames), self.via, entry)

    def callers_variables(self) -> list[Any]:
        return list(variables_of(self._frames[0]).values())

    def labels(self) -> tuple[tuple[str, str], ...]:
        """The short strings in the nearest frames: in a loop over a dict, one of them is the key."""
        found: dict[str, str] = {}
        for frame in reversed(self.user[:_LABEL_FRAMES]):
            variables = variables_of(frame).items()
            found |= {name: text for name, text in variables if type(text) is str and len(text) < _LONGEST_LABEL}
        return tuple((name, text) for name, text in found.items() if not name.startswith("__"))


def is_python_thread() -> bool:
    thread = threading._active.get(threading.get_ident())  # type: ignore[attr-defined]
    return thread is not None and not isinstance(thread, threading._DummyThread)


def _values(frame: FrameType) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in list(variables_of(frame).items())[-_MOST_VALUES:]:
        _describe(name, value, found)
        if name in ("self", "args", "cfg", "config"):
            with contextlib.suppress(AttributeError):  # it has no attributes of its own
                for attribute, member in list(object.__getattribute__(value, "__dict__").items())[:_MOST_VALUES]:
                    _describe(f"{name}.{attribute}", member, found)
    return found


def _describe(name: str, value: Any, found: dict[str, str]) -> None:
    """None of the user's code may run here, so only types whose len() is known to be harmless are measured."""
    kind = type(value)
    if name.startswith("__"):
        return
    if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 64):
        found[name] = f"{value:.6g}" if kind is float else str(value)
    elif kind in (list, tuple, dict, set) or (kind is range and value.stop < sys.maxsize):
        found[f"len({name})"] = str(len(value))
    elif kind is torch.Tensor and not value.is_nested:
        with torch._C.DisableTorchFunction():
            if value.dim():
                found[f"len({name})"] = str(value.shape[0])
