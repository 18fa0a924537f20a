"""The C++ core as Python sees it: its functions, and the questions that it asks back."""

from __future__ import annotations

import atexit
import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from drygpu.machine import patch
from drygpu.machine.start import build
from drygpu.protocol.site import Site, site_at
from drygpu.settings import SetupError

Function = TypeVar("Function", bound=Callable[..., Any])

# No tensor carries this key, so the core alone calls what is registered under it.
PYTHON_KEY = "TESTING_ONLY_GenericWrapper"
SiteTotal = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t, c_size_t)
_Row = ctypes.PYFUNCTYPE(None, ctypes.POINTER(c_int64))

# The result and the arguments of each function in csrc/api.cpp.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "install": (None, c_int, c_size_t, c_size_t, c_size_t),
    "install_native_kernels": (None,),
    "route": (None, c_char_p, c_char_p, c_void_p),
    "route_recurrent": (None, c_char_p),
    "definitions": (c_int64,),
    "dtype_bit": (c_int, c_void_p),
    "set_frame_reader": (None, c_void_p),
    "device_count": (c_int, c_bool),
    "thread_used_gpu": (c_bool,),
    "in_bad_fork": (c_bool,),
    "start": (None,),
    "physical_index": (c_int, c_int),
    "get_device": (c_int,),
    "set_device": (None, c_int),
    "is_used": (c_bool, c_int),
    "draw_seed": (c_uint64,),
    "fill_keep_mask": (None, c_void_p, c_size_t, c_double, c_uint64),
    "reset": (None,),
    "try_keep_backward": (c_bool, c_void_p),
    "end_kept_backward": (None,),
    "get_stream": (c_int, c_int),
    "set_stream": (None, c_int, c_int),
    "get_sync_debug_mode": (c_int,),
    "set_sync_debug_mode": (None, c_int),
    "is_capturing": (c_bool,),
    "set_capturing": (None, c_bool),
    "checksum": (c_bool, c_void_p, c_void_p),
    "last_writer": (c_void_p, c_void_p),
    "overflow_mark": (c_int64, c_void_p),
    "cut_mark": (c_int64, c_void_p),
    "mark_cut": (None, c_void_p, c_int64),
    "drop_cuts_before": (None, c_int64),
    "memory_stats": (None, c_int, c_void_p),
    "reset_peak_stats": (None, c_int),
    "reset_accumulated_stats": (None, c_int),
    "empty_cache": (None,),
    "free_memory": (c_size_t, c_int),
    "get_memory_fraction": (c_double, c_int),
    "set_memory_fraction": (None, c_double, c_int),
    "free_blas_workspaces": (None,),
    "pin": (None, c_void_p, c_size_t),
    "unpin": (None, c_void_p),
    "resize": (None, c_void_p, c_size_t),
    "back_with": (None, c_void_p, c_void_p),
    "host_view": (ctypes.py_object, c_void_p),
    "defer": (None, c_void_p, c_int64),
    "mark_overwritten": (None, c_void_p, c_int64),
    "origin": (c_void_p, c_void_p),
    "memory_by_site": (None, c_int, SiteTotal),
    "configure_allocator": (None, c_bool, c_size_t),
    "set_allowance": (None, c_int, c_size_t),
    "set_role": (None, c_void_p, c_int, c_bool),
    "set_role_of_new_blocks": (None, c_int),
    "peak": (c_size_t, c_int),
    "sum_of_peaks": (c_size_t,),
    "held_at_peak": (None, c_int, SiteTotal),
    "timeline": (None, c_int, _Row),
    "keep_history": (None, c_size_t, c_bool, c_bool),
    "traces": (None, c_int, _Row),
    "extents": (None, c_int, _Row),
    "gate_on_cpu": (None, c_char_p),
    "set_computing": (c_bool, c_bool),
    "values": (c_int, c_void_p),
    "make_up": (None, c_void_p, c_bool),
    "write_stand_ins": (None, c_void_p),
}

native = SimpleNamespace()
_answers: dict[str, Callable[..., Any]] = {}
_libraries: list[Any] = []  # a torch Library unregisters its kernels when it dies


@dataclass(frozen=True)
class OperatorError:
    """An error on its way out of a GPU kernel. For a device-side assert, `message` is the CPU kernel's."""

    op: str
    message: str
    operands: list[tuple[str, torch.Tensor]]
    rule: str | None  # by which drygpu refuses the call, such as "device-assert"; None for torch's own errors


error_listeners: list[Callable[[OperatorError], None]] = []
_use_listeners: list[Callable[[int], None]] = []
_sync_listeners: list[Callable[[int], None]] = []


def load() -> None:
    """Open the core. This changes nothing in torch yet."""
    path = build.core().locate()
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise SetupError(
            f"the core does not load beside torch {torch.__version__} ({error}). Delete {path} to have it rebuilt, "
            "and set CXX to a compiler that matches this torch's."
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"drygpu_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(native, name, function)
    atexit.register(ctypes.CDLL(str(path)).drygpu_drain_autograd)


def connect() -> None:
    """Open the channel for the core's questions."""
    channel = library("drygpu", "FRAGMENT")
    channel.define("ask(str question, Any[] arguments) -> Any")
    channel.impl("ask", callback(lambda question, arguments: _answers[question](*arguments)), PYTHON_KEY)


def library(namespace: str, kind: str = "IMPL") -> Any:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def untraced(function: Function) -> Function:
    """Hide a function that C++ calls, and all that it calls, from torch.compile's frame hook."""
    patch.never_compile(function)
    return function


def callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Python code that stands for a kernel: the program's function modes must not see inside it."""

    @functools.wraps(function)
    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


def answers(question: str) -> Callable[[Function], Function]:
    """Register the function that answers one of the core's questions."""

    def register(function: Function) -> Function:
        _answers[question] = function
        return function

    return register


def device_count() -> int:
    """As the driver counts: CUDA_VISIBLE_DEVICES is read for the last time, and later forks are denied CUDA."""
    return native.device_count(True)


def peek_device_count() -> int:
    """For drygpu's own questions, which must have neither of those effects."""
    return native.device_count(torch.cuda.is_initialized())


def physical_index(index: int) -> int:
    """The GPU that a visible index means, whatever CUDA_VISIBLE_DEVICES says."""
    return native.physical_index(index)


def origin(tensor: torch.Tensor) -> Site | None:
    """The user's expression that was running when this tensor's storage was allocated."""
    with torch._C.DisableTorchFunction():
        return site_at(native.origin(tensor._cdata))


def last_writer(tensor: torch.Tensor) -> Site | None:
    """The user's expression that last wrote to this GPU tensor's storage. A backward pass has none."""
    with torch._C.DisableTorchFunction():
        return site_at(native.last_writer(tensor._cdata))


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over a dense GPU tensor's memory: no copy, no check, no wait and no autograd."""
    with torch._C.DisableTorchFunction():
        return native.host_view(tensor._cdata)


def memory_by_site(device: int) -> list[tuple[Site | None, int, int]]:
    """The live bytes and blocks of a GPU by the expression that allocated them, largest first."""
    rows: list[tuple[Site | None, int, int]] = []
    native.memory_by_site(device, SiteTotal(lambda site, size, blocks: rows.append((site_at(site), size, blocks))))
    return sorted(rows, key=lambda row: -row[1])


def rows(function: Callable[..., None], device: int, width: int) -> list[list[int]]:
    """What a function of the core lists for a GPU, each row as `width` numbers."""
    listed: list[list[int]] = []
    function(device, _Row(lambda row: listed.append(row[:width])))
    return listed


def defer(tensor: torch.Tensor, token: int) -> None:
    """Until `undefer`, each kernel that touches this tensor's storage first calls the `on_deferred_use` callback."""
    with torch._C.DisableTorchFunction():
        native.defer(tensor._cdata, token)


def undefer(tensor: torch.Tensor) -> None:
    defer(tensor, 0)


def on_deferred_use(settle: Callable[[int], None]) -> None:
    answers("deferred_use")(settle)


def on_synchronize(listener: Callable[[int], None]) -> None:
    """Call `listener(device)` before the host waits for a device, a stream or an event."""
    _sync_listeners.append(listener)


def on_first_use(listener: Callable[[int], None]) -> None:
    """Call `listener(device)` on the allocating thread when this process first puts memory on a GPU."""
    _use_listeners.append(listener)


def on_operator_error(listener: Callable[[OperatorError], None]) -> None:
    """Call `listener` on the raising thread before an error leaves a GPU kernel. It must keep no tensor."""
    error_listeners.append(listener)


@answers("synchronize")
def _synchronize(device: int) -> None:
    for listener in _sync_listeners:
        listener(device)


@answers("first_use")
def _first_use(device: int) -> None:
    for listener in _use_listeners:
        listener(device)
