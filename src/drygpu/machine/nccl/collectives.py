"""Each collective as a plan: what NCCL checks, what this rank puts in, and how it works out its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drygpu.machine import core
from drygpu.machine.nccl import payloads, refusals
from drygpu.machine.nccl.reductions import Reduction
from drygpu.protocol.wire import Parcel, Signature

Parcels = Sequence[Parcel]  # one for each seat


class Seat(NamedTuple):
    """This rank's place in a group."""

    members: tuple[int, ...]
    number: int

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass
class Plan:
    call: str
    signature: Signature
    subject: Tensor  # the tensor that a finding speaks of
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    deliver: Callable[[Parcels], None]
    reduction: Reduction | None = None
    peer: int | None = None  # a seat, for a send or a receive
    staged: bool = False  # NCCL copies the inputs to a flat buffer first, so their strides do not matter

    def host_inputs(self) -> list[Tensor]:
        views = map(core.host_view if self.staged else _memory, self.inputs)
        return [self.reduction.scaled(view) if self.reduction else view for view in views]


def all_reduce(seat: Seat, tensors: Sequence[Tensor], reduction: Reduction) -> Plan:
    signature = _checked("all_reduce", tensors, reduction)

    def deliver(sources: Parcels) -> None:
        shared = seat.size > 3 and len(tensors) == 1  # or every member would read every other's input
        for index, result in enumerate(map(_memory, tensors)):
            if not (shared and payloads.take_shared(sources[0], result)):
                reduction.run(sources, result, index)
                if shared:
                    payloads.share(sources[0], result)

    return Plan("all_reduce", signature, tensors[0], tensors, tensors, deliver, reduction)


def barrier(tensor: Tensor) -> Plan:
    """NCCL has no barrier. torch reduces one zero, which pairs up with any other reduction of one float."""
    signature = Signature("all_reduce", "float32", (1,), 4, reduction="SUM")
    return Plan("barrier", signature, tensor, [], [], lambda sources: None)


def reduce(seat: Seat, tensor: Tensor, reduction: Reduction, root: int) -> Plan:
    signature = _checked("reduce", [tensor], reduction)._replace(root=_root(seat, root))
    outputs = [tensor] if seat.number == root else []

    def deliver(sources: Parcels) -> None:
        for output in outputs:
            reduction.run(sources, _memory(output))

    return Plan("reduce", signature, tensor, [tensor], outputs, deliver, reduction)


def broadcast(seat: Seat, tensor: Tensor, root: int) -> Plan:
    signature = _checked("broadcast", [tensor])._replace(root=_root(seat, root))
    if seat.number == root:
        return Plan("broadcast", signature, tensor, [tensor], [], lambda sources: None)
    return Plan("broadcast", signature, tensor, [], [tensor], lambda got: payloads.unpack(got[root], _memory(tensor)))


def all_gather(seat: Seat, outputs: Sequence[Tensor], tensor: Tensor) -> Plan:
    signature = _checked("all_gather", [tensor])
    refusals.check_list("all_gather", outputs, tensor, seat.size, seat.number)
    if len({output.numel() for output in outputs}) > 1:
        signature = signature._replace(counts=tuple(output.numel() for output in outputs))

    def deliver(sources: Parcels) -> None:
        for source, output in zip(sources, outputs, strict=True):
            payloads.unpack(source, core.host_view(output) if output.is_cuda else output)

    return Plan("all_gather", signature, tensor, [tensor], outputs, deliver, staged=True)


def all_gather_flat(seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Plan:
    signature = _checked("all_gather", inputs)
    refusals.check("all_gather", outputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        refusals.check_multiple("all_gather_into_tensor", output, tensor, seat.size)

    def deliver(sources: Parcels) -> None:
        for index, output in enumerate(outputs):
            for source, row in zip(sources, _rows(output, seat.size), strict=True):
                payloads.unpack(source, row, index)

    return Plan("all_gather", signature, inputs[0], inputs, outputs, deliver)


def gather(seat: Seat, outputs: Sequence[Tensor], tensor: Tensor, root: int, *, flat: bool = False) -> Plan:
    signature = _checked("gather", [tensor])._replace(root=_root(seat, root))
    if seat.number != root:
        return Plan("gather", signature, tensor, [tensor], [], lambda sources: None)
    refusals.check("gather", outputs, contiguous=flat)
    if flat:
        refusals.check_multiple("gather_into_tensor", outputs[0], tensor, seat.size)
    else:
        refusals.check_list("gather", outputs, tensor, seat.size, None)

    def deliver(sources: Parcels) -> None:
        rows = _rows(outputs[0], seat.size) if flat else map(_memory, outputs)
        for source, row in zip(sources, rows, strict=True):
            payloads.unpack(source, row)

    return Plan("gather", signature, tensor, [tensor], outputs, deliver)


def scatter(seat: Seat, output: Tensor, inputs: Sequence[Tensor], root: int) -> Plan:
    signature = _checked("scatter", [output])._replace(root=_root(seat, root))
    if seat.number == root:
        refusals.check("scatter", inputs, contiguous=False)
        refusals.check_list("scatter", inputs, output, seat.size, None)

    def deliver(sources: Parcels) -> None:
        payloads.unpack(sources[root], _memory(output), seat.number)

    return Plan("scatter", signature, output, inputs, [output], deliver)


def reduce_scatter(seat: Seat, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Plan:
    signature = _checked("reduce_scatter", [output], reduction)
    refusals.check("reduce_scatter", inputs, contiguous=False)
    refusals.check_list("reduce_scatter", inputs, output, seat.size, seat.number)
    if len({tensor.numel() for tensor in inputs}) > 1:
        signature = signature._replace(counts=tuple(tensor.numel() for tensor in inputs))

    def deliver(sources: Parcels) -> None:
        reduction.run(sources, core.host_view(output), skip=sources[0].offsets[seat.number])

    return Plan("reduce_scatter", signature, output, inputs, [output], deliver, reduction, staged=True)


def reduce_scatter_flat(seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction) -> Plan:
    signature = _checked("reduce_scatter", outputs, reduction)
    refusals.check("reduce_scatter", inputs, contiguous=False)
    for output, tensor in zip(outputs, inputs, strict=True):
        refusals.check_multiple("reduce_scatter_tensor", tensor, output, seat.size)

    def deliver(sources: Parcels) -> None:
        for index, output in enumerate(outputs):
            reduction.run(sources, _memory(output), index, seat.number * output.nbytes)

    return Plan("reduce_scatter", signature, inputs[0], inputs, outputs, deliver, reduction)


def all_to_all(seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Plan:
    signature = _checked("all_to_all", inputs)._replace(expects=tuple(output.numel() for output in outputs))
    refusals.check("all_to_all", outputs)
    for tensors in (inputs, outputs):
        refusals.check_list("all_to_all", tensors, inputs[0], seat.size, -1)

    def deliver(sources: Parcels) -> None:
        for source, output in zip(sources, outputs, strict=True):
            payloads.unpack(source, _memory(output), seat.number)

    return Plan("all_to_all", signature, inputs[0], inputs, outputs, deliver)


def all_to_all_flat(seat: Seat, output: Tensor, tensor: Tensor, received: list[int], sent: list[int]) -> Plan:
    refusals.check("all_to_all", [tensor, output])
    return all_to_all(seat, _split(output, received, seat.size), _split(tensor, sent, seat.size))


def send(tensor: Tensor, peer: int) -> Plan:
    signature = _checked("send", [tensor])._replace(operation="transfer")
    return Plan("send", signature, tensor, [tensor], [], lambda sources: None, peer=peer)


def recv(tensor: Tensor, peer: int) -> Plan:
    signature = _checked("recv", [tensor])._replace(operation="transfer")
    return Plan(
        "recv", signature, tensor, [], [tensor], lambda got: payloads.unpack(got[0], _memory(tensor)), peer=peer
    )


def _checked(call: str, tensors: Sequence[Tensor], reduction: Reduction | None = None) -> Signature:
    refusals.check(call, tensors)
    first = tensors[0]
    if reduction:
        refusals.check_reduction(call, reduction, first)
    name = reduction.name.removeprefix("PREMUL_") if reduction else ""
    counts = tuple(tensor.numel() for tensor in tensors)
    return Signature(call, refusals.dtype_name(first), counts, first.element_size(), reduction=name)


def _root(seat: Seat, root: int) -> int:
    if not 0 <= root < seat.size:
        raise ValueError(f"invalid root rank: {root}")
    return seat.members[root]


def _memory(tensor: Tensor) -> Tensor:
    return refusals.in_memory_order(core.host_view(tensor))


def _rows(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return _memory(tensor).view(count, tensor.numel() // count).unbind()


def _split(tensor: Tensor, sizes: list[int], members: int) -> Sequence[Tensor]:
    if not sizes and len(tensor) % members:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    if sizes and len(sizes) != members:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if sizes and sum(sizes) != len(tensor):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    with torch.no_grad():
        return tensor.split(sizes or [len(tensor) // members] * members)
