"""NCCL's reductions. Every rank adds in the order of the seats, so all get the same bits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from drygpu.machine import compat, unsupported
from drygpu.machine.nccl import payloads
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol.wire import Payload

_CHUNK = 1 << 17  # elements: stays in the cache, and keeps the scratch memory small
_COMBINE = {"PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
_COMBINE |= {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}  # only gloo takes these
_captured: ContextVar[Reduction | None] = ContextVar("captured", default=None)


class Reduction(NamedTuple):
    name: str
    factor: Any = None  # of PREMUL_SUM: each rank scales its own input

    @classmethod
    def of(cls, boxed: Any) -> Reduction:
        if captured := _captured.get():
            return captured
        name = dist.ReduceOp.RedOpType(boxed.op()).name
        return cls(name, _unboxed(boxed).__getstate__()[1] if name == "PREMUL_SUM" else None)

    def scaled(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.factor is None:
            return tensor
        return tensor * (self.factor.item() if isinstance(self.factor, torch.Tensor) else self.factor)

    def run(self, sources: Sequence[Payload], into: torch.Tensor, index: int = 0, skip: int = 0) -> None:
        result = into if into.is_contiguous() else torch.empty(into.shape, dtype=into.dtype, device="cpu")
        flat = (torch.view_as_real(result) if result.is_complex() else result).view(-1)
        scratch = torch.empty(min(len(flat), _CHUNK), dtype=flat.dtype, device="cpu")
        for start in range(0, len(flat), _CHUNK):
            chunk = flat[start : start + _CHUNK]
            self._run_chunk(sources, chunk, scratch[: len(chunk)], index, skip + start * flat.element_size())
        if result is not into:
            into.copy_(result)

    def _run_chunk(
        self, sources: Sequence[Payload], chunk: torch.Tensor, scratch: torch.Tensor, index: int, skip: int
    ) -> None:
        payloads.unpack(sources[0], chunk, index, skip)
        # Narrow floats are summed in float32: the CPU has no float8 arithmetic, and AVG must not overflow on the way.
        total = chunk.float() if chunk.is_floating_point() and chunk.element_size() < 4 else chunk
        combine = _COMBINE.get(self.name, torch.add)
        for source, copies in itertools.groupby(sources[1:]):  # mirrored ranks repeat a payload, which is read once
            payloads.unpack(source, scratch, index, skip)
            operand = scratch.to(total.dtype)
            for _ in copies:
                combine(total, operand, out=total)
        if self.name == "AVG":
            total.div_(len(sources), rounding_mode=None if total.is_floating_point() else "trunc")
        if total is not chunk:
            chunk.copy_(total)


def as_captured(op: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
    """Bind a collective to its reduction, for a CUDA graph. A replay may be unable to find PREMUL_SUM's factor."""
    boxed = [each for each in arguments if isinstance(each, torch.ScriptObject) and each._type().name() == "ReduceOp"]
    reduction = Reduction.of(boxed[0]) if boxed else None

    def call(*args: Any, **kwargs: Any) -> Any:
        token = _captured.set(reduction)
        try:
            return op(*args, **kwargs)
        finally:
            _captured.reset(token)

    return call


def _unboxed(boxed: Any) -> Any:
    if compat.has(compat.REDUCE_OP_UNBOXING):
        return dist.ReduceOp.unbox(boxed)
    # Older torch cannot unbox a ReduceOp, but the calling frame still holds the options that contain it.
    options = (value for value in Stack().callers_variables() if type(value).__name__.endswith("Options"))
    found = [each.reduceOp for each in options if hasattr(each, "reduceOp")]
    if len(found) != 1:
        unsupported.refuse("PREMUL_SUM from C++ on this version of torch", "Use SUM, and scale the tensor first.")
    return found[0]
