"""What `triton.compile` returns here: a kernel that has passed Triton's front end, and is interpreted when launched."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton._C.libtriton import ir  # type: ignore
from triton.runtime import interpreter  # type: ignore

from drygpu.machine import unsupported, values
from drygpu.machine.libraries import gpu_operators
from drygpu.machine.libraries.triton import bounds, language, numerics
from drygpu.protocol import records
from drygpu.protocol.shapes import Values

_NOTE = "Triton kernels ran in Triton's interpreter: their limits on shared memory and registers were not checked."
_LARGEST_GRID = (2**31 - 1, 65535, 65535)  # CUDA's limits
_ONLY_IN_GPU_CODE = ("asm", "kernel", "metadata", "n_regs", "n_spills", "_init_handles")

_lock = threading.RLock()  # while a kernel is interpreted, `triton.language` is changed for all threads
_launches: dict[int, Callable[[Sequence[torch.Tensor]], None]] = {}
_numbers = itertools.count()

numerics.install()
bounds.install()
_launch = gpu_operators.define(
    "triton_launch(int number, Tensor[] read, Tensor(a!)[] written) -> ()",
    lambda number, read, written: _launches[number]([*read, *written]),
)


class Kernel:
    function = packed_metadata = None
    _writes: list[bool] | None = None

    def __init__(self, source: Any, target: Any, options: dict[str, Any] | None) -> None:
        if not isinstance(source, triton.compiler.ASTSource) or source.fn.is_gluon():
            unsupported.refuse("a Triton kernel that is written in Gluon or in Triton's IR")
        self.src, self.name = source, source.name
        self._full_name = f"{source.fn.__module__}.{source.name}"
        target = target or triton.runtime.driver.active.get_current_target()
        backend, context = triton.compiler.make_backend(target), ir.context()
        parsed = backend.parse_options(dict(options or {}))
        ir.load_dialects(context)
        backend.load_dialects(context)
        with _lock:  # this raises the kernel's CompilationError, if it has one
            module = source.make_ir(
                target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
            )
        if values.shapes_only:
            from drygpu.machine.libraries.triton import writes  # imported late: it loads much of torch.compile

            self._writes = writes.of(module)

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_IN_GPU_CODE:
            unsupported.refuse(f"`{name}` of the compiled Triton kernel {self._full_name}")
        raise AttributeError(name)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._start((*grid, 1, 1)[:3], arguments)

    def launch_metadata(self, *arguments: Any) -> None:
        """Only profilers read it."""

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The kernel's arguments come after the stream, three kinds of metadata and two hooks."""
        self._start((x, y, z), rest[6:])

    def _start(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        if not all(grid):
            return
        if not all(0 < size <= largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        records.write_note(_NOTE)
        tensors: list[tuple[str, torch.Tensor]] = []
        makers = [
            _maker(
                parameter.name, None if parameter.is_constexpr else self.src.signature[parameter.name], value, tensors
            )
            for parameter, value in zip(self.src.fn.params, arguments, strict=True)
        ]
        self._check_devices(tensors)
        # An operator has one device. Pinned memory and a peer's are reached by their addresses.
        device = next((tensor.device for _, tensor in tensors if tensor.is_cuda), None)
        own = {index: tensor for index, (_, tensor) in enumerate(tensors) if tensor.device == device}
        positions, addresses = list(own), [tensor.data_ptr() for _, tensor in tensors]

        extents = [(each.storage_offset() * each.itemsize, each.untyped_storage().nbytes()) for _, each in tensors]
        pointers = sum(str(kind).count("*") + str(kind).count("tensordesc") for kind in self.src.signature.values())

        def launch(given: Sequence[torch.Tensor]) -> None:
            for position, tensor in zip(positions, given, strict=True):
                addresses[position] = tensor.data_ptr()  # a graph's replay may bring other memory
            spans = [(at - offset, at - offset + size) for at, (offset, size) in zip(addresses, extents, strict=True)]
            self._interpret(grid, makers, addresses, spans if pointers == len(tensors) else None)

        # A capture must undo the kernel's writes, which are not known beforehand. So there every tensor counts.
        is_captured = device is not None and torch.cuda.is_current_stream_capturing()
        operands = [tensor.detach() for tensor in own.values()]
        _launches[number := next(_numbers)] = launch
        try:
            _launch(number, *(([], operands) if is_captured else (operands, [])))
        finally:
            if not is_captured:
                del _launches[number]
        if values.shapes_only:
            self._make_up_results([tensor for _, tensor in tensors])

    def _make_up_results(self, tensors: list[torch.Tensor]) -> None:
        """The kernel did not run if a tensor was hollow. Otherwise it ran, perhaps on made-up numbers."""
        if (given := values.of(*tensors)) == Values.REAL:
            return
        is_known = self._writes is not None and len(self._writes) == len(tensors)
        for position, tensor in enumerate(tensors):
            if not is_known or (self._writes and self._writes[position]):
                may_be_input = not is_known and not tensor.is_floating_point()
                values.make_up(tensor, keep=given == Values.MADE_UP or may_be_input)

    def _check_devices(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        if os.environ.get("TRITON_INTERPRET") == "1":
            return  # the program has asked for the interpreter, which takes CPU tensors anywhere
        for name, tensor in tensors:
            if tensor.is_cpu and tensor.data_ptr() and not tensor.is_pinned():
                where = f"{name} is on cpu, but expected cuda:{torch.cuda.current_device()}"
                error = ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?): {where}")
                raise gpu_operators.misplaced(error, self._full_name, dict(tensors))

    def _interpret(
        self,
        grid: Sequence[int],
        makers: list[Callable[[list[int]], Any]],
        addresses: list[int],
        spans: list[bounds.Span] | None,
    ) -> None:
        builder = interpreter.interpreter_builder
        try:
            with _lock, language.interpreted(), np.errstate(all="ignore"):
                arguments = [make(addresses) for make in makers]
                bounds.confine(self._full_name, spans)
                builder.set_grid_dim(*grid)
                for z, y, x in itertools.product(*map(range, reversed(grid))):
                    builder.set_grid_idx(x, y, z)
                    self.src.fn(*arguments)
        except bounds.WriteOutside as error:
            raise RuntimeError(*error.args) from None
        except Exception as error:  # the front end has accepted the kernel, so the fault is the interpreter's
            unsupported.refuse(f"the Triton kernel {self._full_name}, on which its interpreter raised {error!r}")


def _maker(name: str, kind: Any, value: Any, tensors: list[tuple[str, torch.Tensor]]) -> Callable[[list[int]], Any]:
    """A function from the tensors' addresses to this argument as the kernel sees it. Tensors are added to the list.

    `kind` is the launcher's name for its type, such as "*bf16", or None for a parameter that is declared constexpr.
    """
    if isinstance(kind, tuple):
        parts = [_maker(name, *pair, tensors) for pair in zip(kind, value, strict=True)]
        rebuild = getattr(type(value), "_make", tuple)
        return lambda addresses: rebuild([make(addresses) for make in parts])
    if kind is None or kind == "constexpr":
        return lambda addresses: value
    if kind.startswith("tensordesc"):
        pointer = _maker(name, triton.runtime.jit.mangle_type(value.base), value.base, tensors)
        return functools.partial(_descriptor, pointer, value.shape, value.strides, value.block_shape, value.padding)
    dtype = tl.str_to_ty(kind, None)
    tensor = value.base if isinstance(value, triton.runtime.jit.TensorWrapper) else value
    if not isinstance(tensor, torch.Tensor):
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        return lambda addresses: numerics.scalar(number, dtype)
    position = len(tensors)
    tensors.append((name, tensor))
    return lambda addresses: numerics.scalar(addresses[position], dtype)


def _descriptor(pointer: Any, shape: Any, strides: Any, block: Any, padding: str, addresses: list[int]) -> Any:
    return tl.make_tensor_descriptor(pointer(addresses), list(shape), list(strides), list(block), padding)
