"""Stream capture. Operators run, so that they are checked and have shapes; their effects are taken back at the end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from drygpu.machine import core, unsupported
from drygpu.machine.cuda.graph_replay import Draw, Draws, Memory, Step, Tape, View, wait_for_collectives
from drygpu.machine.cuda.storage import as_bytes

aten = torch.ops.aten
_BASIC = ("aten", "prim", "prims")
_COPIES = (aten.copy_.default, aten._to_copy.default)
_UNPINNED = (
    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
    "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True."
)


def host_bytes(storage: UntypedStorage) -> Tensor:
    whole = as_bytes(storage)
    return core.host_view(whole) if whole.is_cuda else whole


def _tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that an operator may write.

    Outside torch's basic operators a schema cannot be trusted, so every tensor counts. Those of the norms leave out
    that the running statistics are written.
    """
    for position, argument in enumerate(op._schema.arguments if isinstance(op, torch._ops.OpOverload) else ()):
        if argument.is_write or argument.name.startswith("running_") or op.namespace not in _BASIC:
            yield from _tensors(args[position] if position < len(args) else kwargs.get(argument.name))


def _gpu_of(tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device | None:
    devices = (*(tensor.device for tensor in tensors), kwargs.get("device"))
    return next((device for device in devices if device is not None and device.type == "cuda"), None)


def _check_copy(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    unpinned = any(tensor.is_cpu and tensor.numel() and not tensor.is_pinned() for tensor in _tensors(args))
    to_host = (kwargs.get("device") or args[0].device).type == "cpu"
    if unpinned or (op is aten._to_copy.default and to_host and not kwargs.get("non_blocking")):
        raise RuntimeError(_UNPINNED)


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.invalidated = False
        self.streams: set[torch.cuda.Stream] = set()
        self._memories: dict[int, Memory] = {}
        self._old_contents: dict[int, tuple[UntypedStorage, Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `core.untraced` keeps dynamo out too, and does not import it

    def join(self, stream: torch.cuda.Stream) -> None:
        if stream not in self.streams:
            self.streams.add(stream)
            with torch.cuda.stream(stream):
                core.native.set_capturing(True)

    def finish(self) -> None:
        """Leave memory and generators as they were. No captured work is in flight, since on a GPU none has run."""
        for stream in self.streams:
            with torch.cuda.stream(stream):
                core.native.set_capturing(False)
                stream.synchronize()
        for storage, old in self._old_contents.values():
            if storage.nbytes() >= len(old):
                host_bytes(storage)[: len(old)] = old
        for draws in self.tape.draws.values():
            draws.length = max(draws.state.get_offset() - draws.start, 0)
            draws.state.set_offset(draws.start)

    @core.untraced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor comes back with its plain parts
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = _tensors(args, kwargs)
            gpu = _gpu_of(inputs, kwargs)
            stream = torch.cuda.current_stream(gpu) if gpu else None
            # A default stream cannot join a capture: its work is done now, and never again.
            if stream is None or not stream.stream_id or torch.Tag.inplace_view in getattr(op, "tags", ()):
                return op(*args, **kwargs)
            self.join(stream)
            try:
                return self._record(op, args, kwargs, inputs, stream.device_index)
            except RuntimeError as error:
                self.invalidated |= "stream is capturing" in str(error)
                raise

    def _record(self, op: Any, args: Any, kwargs: Any, inputs: list[Tensor], gpu: int) -> Any:
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in inputs):
            unsupported.refuse("sparse and nested tensors in a CUDA graph")
        if op in _COPIES:
            _check_copy(op, args, kwargs)
        written = list(_written(op, args, kwargs))
        for tensor in written:
            self._keep_old(tensor.untyped_storage())
        draw = self._draw(op, args, kwargs, gpu)
        if op.namespace == "c10d":
            from drygpu.machine.nccl import reductions  # not earlier: a wheel may lack torch.distributed

            op = reductions.as_captured(op, args)

        result = op(*args, **kwargs)

        leaves = tree_leaves(result)
        wait_for_collectives(leaves)
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        results = {
            position: self._result(leaf)
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor) and leaf.untyped_storage()._cdata not in known
        }
        if written or results:
            arguments = tree_map_only(Tensor, self._argument, (args, kwargs))
            self.tape.append(Step(op, arguments, results, torch.cuda.current_device(), draw))
        return result

    def _keep_old(self, storage: UntypedStorage) -> None:
        """Save the contents of memory that is older than the capture, for `finish` to put back."""
        memory = self._memories.get(storage._cdata)
        if not (memory and memory.allocated) and storage._cdata not in self._old_contents:
            self._old_contents[storage._cdata] = storage, host_bytes(storage).clone()

    def _draw(self, op: Any, args: Any, kwargs: Any, gpu: int) -> Draw | None:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return None
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator))
        generator = next(given, torch.cuda.default_generators[gpu])
        if generator.device.type != "cuda":
            return None  # the operator refuses it
        draws = self.tape.draws.setdefault((generator._cdata, generator.initial_seed()), Draws(generator))
        return Draw(draws, generator.get_offset() - draws.start)

    def _view(self, tensor: Tensor, *, allocated: bool) -> View:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = Memory(storage, allocated=allocated)
        return View(self._memories[storage._cdata], tensor)

    def _result(self, tensor: Tensor) -> View:
        if tensor.is_cpu:
            tensor.untyped_storage()._drygpu_replayed = True  # such as attention's seed, which its backward reads
        return self._view(tensor, allocated=True)

    def _argument(self, tensor: Tensor) -> View | Tensor:
        """A kernel takes a host tensor by value, but a copy reads pinned memory at each replay."""
        if tensor.is_cuda or tensor.is_pinned() or hasattr(tensor.untyped_storage(), "_drygpu_replayed"):
            return self._view(tensor, allocated=False)
        return tensor.clone()
