"""The compiled base of torch.cuda.CUDAGraph, with the refusals of CUDA's stream capture."""

from __future__ import annotations

import importlib
import warnings
import weakref
from typing import Any

import torch

from drygpu.machine import compat, core, patch
from drygpu.machine.cuda import pools
from drygpu.machine.cuda.compiled import nothing
from drygpu.machine.cuda.graph_capture import Recorder, host_bytes
from drygpu.machine.cuda.graph_replay import Memory, Tape
from drygpu.machine.unsupported import refusing

_capturing: list[_CUDAGraph] = []
_never_replayed: weakref.WeakSet[_CUDAGraph] = weakref.WeakSet()


class _CUDAGraph:
    _tape: Tape | None = None
    _recorder: Recorder | None = None
    _has_graph_exec = False
    _hidden: dict[Memory, torch.Tensor]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in ("global", "thread_local", "relaxed", "default"):
            raise RuntimeError(
                f"Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, got {capture_error_mode}"
            )
        if self._tape is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        self._stream = torch.cuda.current_stream()
        if not self._stream.stream_id:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        if core.native.is_capturing():
            raise compat.cuda_error("the operation cannot be performed in the present state")
        torch.cuda.synchronize()  # a real capture touches no memory, so this one must not race with earlier work
        for graph in _never_replayed:
            graph._reveal_results()
        self._pool = pool or pools.new_handle()
        self._recorder = Recorder()
        self._recorder.join(self._stream)
        self._recorder.__enter__()
        _capturing.append(self)

    def capture_end_pre(self) -> None:
        if self._recorder is None:
            raise RuntimeError("capture_end() called before capture_begin().")
        if torch.cuda.current_stream() != self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        recorder, self._recorder = self._recorder, None
        _capturing.remove(self)
        recorder.__exit__(None, None, None)
        recorder.finish()
        if not recorder.invalidated:
            self._tape, self._hidden = recorder.tape, {}
            _never_replayed.add(self)
        for graph in _never_replayed:
            graph._hide_results()
        if recorder.invalidated:
            raise compat.cuda_error("operation failed due to a previous error during capture")
        if not recorder.tape.steps:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be captured on wrong "
                "device or stream.",
                stacklevel=2,
            )

    def capture_end(self) -> None:
        _CUDAGraph.capture_end_pre(self)
        _CUDAGraph.instantiate(self)

    def instantiate(self) -> None:
        if self._tape is None:
            raise RuntimeError("capture_end() must have been called before calling instantiate")
        self._has_graph_exec = True

    @core.untraced
    def replay(self) -> None:
        tape = self._captured("replay")
        _never_replayed.discard(self)
        self._hidden = {}
        tape.replay()

    def reset(self) -> None:
        _never_replayed.discard(self)
        self._tape, self._hidden, self._has_graph_exec = None, {}, False

    def pool(self) -> tuple[int, int]:
        self._captured("pool()")
        return self._pool

    def pools(self) -> list[tuple[int, int]]:
        self._captured("pools()")
        return [self._pool]

    @staticmethod
    def get_currently_capturing_graph() -> _CUDAGraph:
        if not (_capturing and core.native.is_capturing()):
            raise RuntimeError("The current stream is not currently capturing.")
        return _capturing[-1]

    def _get_rng_state_buffers(self) -> list[torch.Tensor]:
        return []

    capture_end_post = register_generator_state = enable_debug_mode = _retain_pool = nothing
    debug_dump = raw_cuda_graph = raw_cuda_graph_exec = set_raw_cuda_graph_exec = refusing("the nodes of a CUDA graph")
    begin_capture_to_if_node = begin_capture_to_while_node = refusing("conditional nodes in a CUDA graph")

    def _captured(self, method: str) -> Tape:
        if self._tape is None:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._tape

    def _hide_results(self) -> None:
        """Until the first replay a graph's results are unwritten memory. Here they are NaN, or zero for integers."""
        for step in self._captured("replay").steps:
            for view in step.results.values():
                storage = view.memory.storage()
                if storage is not None and storage.is_cuda and view.memory not in self._hidden:
                    contents = host_bytes(storage)
                    self._hidden[view.memory] = contents.clone()
                    contents.fill_(0xFF if view.dtype.is_floating_point else 0)

    def _reveal_results(self) -> None:
        """Put the hidden results back. A later capture may read them, and here a capture really computes."""
        while self._hidden:
            memory, contents = self._hidden.popitem()
            storage = memory.storage()
            if storage is not None and storage.nbytes() == len(contents):
                host_bytes(storage).copy_(contents)


def _rebuild(module: Any, package: Any) -> None:
    """Run the module again, so that its classes derive from the new base, and renew what its package exports."""
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__}
    exported = [name for name in own if getattr(package, name, None) is own[name]]
    importlib.reload(module)
    patch.replace(package, **{name: getattr(module, name) for name in exported})


def install() -> None:
    patch.replace(torch._C, _CUDAGraph=_CUDAGraph, _acceleratorGraph=_CUDAGraph, _graph_pool_handle=pools.new_handle)
    _rebuild(torch.cuda.graphs, torch.cuda)
    if compat.has(compat.ACCELERATOR_GRAPHS):
        _rebuild(torch.accelerator.graphs, torch.accelerator)
