"""Each collective as a plan: what NCCL checks, what this rank puts in, and how it works out its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drygpu import usercode
from drygpu.findings import Finding
from drygpu.machine import core, values
from drygpu.machine.nccl import layouts, payloads, refusals
from drygpu.machine.nccl.reductions import Reduction
from drygpu.protocol import records
from drygpu.protocol.shapes import Values
from drygpu.protocol.wire import Payload, Signature

Payloads = Sequence[Payload]  # one for each seat


class Seat(NamedTuple):
    """This rank's place in a group: the members' global ranks, and its own position among them."""

    members: tuple[int, ...]
    number: int

    @property
    def size(self) -> int:
        return len(self.members)


@dataclass
class Plan:
    """One rank's part in a call. `deliver` writes the outputs from the payloads of all members."""

    call: str
    signature: Signature
    subject: Tensor  # the tensor that a finding speaks of
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    deliver: Callable[[Payloads], None]
    reduction: Reduction | None = None
    peer: int | None = None  # a seat, for a send or a receive
    staged: bool = False  # NCCL copies the inputs to a flat buffer first, so their strides do not matter
    unsplit: Tensor | None = None  # the tensor that the program gave, if `inputs` are pieces of it

    def host_inputs(self) -> list[Tensor]:
        views = map(core.host_view if self.staged else layouts.memory, self.inputs)
        return [self.reduction.scaled(view) if self.reduction else view for view in views]

    def filling(self, *, mirrored: bool) -> Callable[[Payloads], None]:
        """`deliver`, for payloads that may have no values. It keeps the outputs alive, but not the inputs."""
        outputs, deliver = self.outputs, self.deliver

        def fill(sources: Payloads) -> None:
            held = max(source.values for source in sources)
            if Values.HOLLOW in (held, values.of(*outputs)):
                return values.make_up(*outputs)
            try:
                deliver(sources)
            except EOFError:
                if not mirrored:
                    raise
                values.make_up(*outputs)  # the mirrored rank would have sent more than the live one did
            if held or mirrored:
                values.make_up(*outputs, keep=True)

        return fill if values.shapes_only else deliver


def all_reduce(seat: Seat, tensors: Sequence[Tensor], reduction: Reduction, *, coalesced: bool = False) -> Plan:
    signature = _checked("all_reduce", tensors, reduction, "dense" if coalesced else "contiguous")
    refusals.check_alike("all_reduce", tensors)

    def deliver(sources: Payloads) -> None:
        # The first member to finish shares its sum, so that not every member reads every input. That costs a write
        # and a read, which saves little or nothing in a group of up to three.
        shared = seat.size > 3 and len(tensors) == 1
        for index, result in enumerate(map(layouts.memory, tensors)):
            if not (shared and payloads.take_shared(sources[0], result)):
                reduction.run(sources, result, index)
                if shared:
                    payloads.share(sources[0], result)

    return Plan("all_reduce", signature, tensors[0], tensors, tensors, deliver, reduction)


def barrier(tensor: Tensor) -> Plan:
    """NCCL has no barrier. torch reduces one zero, which matches any other all_reduce of one float."""
    signature = Signature("all_reduce", "float32", (1,), 4, reduction="SUM")
    return Plan("barrier", signature, tensor, [], [], lambda sources: None)


def reduce(seat: Seat, tensor: Tensor, reduction: Reduction, root: int) -> Plan:
    signature = _checked("reduce", [tensor], reduction)._replace(root=_root(seat, root))
    outputs = [tensor] if seat.number == root else []

    def deliver(sources: Payloads) -> None:
        for output in outputs:
            reduction.run(sources, layouts.memory(output))

    return Plan("reduce", signature, tensor, [tensor], outputs, deliver, reduction)


def broadcast(seat: Seat, tensor: Tensor, root: int) -> Plan:
    signature = _checked("broadcast", [tensor])._replace(root=_root(seat, root))
    if seat.number == root:
        return Plan("broadcast", signature, tensor, [tensor], [], lambda sources: None)
    return Plan(
        "broadcast", signature, tensor, [], [tensor], lambda got: payloads.unpack(got[root], layouts.memory(tensor))
    )


def all_gather(seat: Seat, outputs: Sequence[Tensor], tensor: Tensor) -> Plan:
    signature = _checked("all_gather", [tensor])
    if len(outputs) > seat.size:
        _warn_of_spare_outputs(len(outputs), seat.size)
        outputs = outputs[: seat.size]
    refusals.check_list("all_gather", outputs, tensor, seat.size, seat.number)
    if len({output.numel() for output in outputs}) > 1:  # one broadcast for each member, straight into the outputs
        signature = signature._replace(counts=tuple(output.numel() for output in outputs))
        refusals.check_on_gpu("all_gather", outputs)
        layouts.warn_if_misread("all_gather", outputs, tensor)
    elif torch.is_grad_enabled() and (leaves := [each for each in outputs if each.requires_grad and each.is_leaf]):
        error = RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        refusals.refuse(error, "leaf", "all_gather", leaves[0])

    def deliver(sources: Payloads) -> None:
        for source, output in zip(sources, outputs, strict=True):
            payloads.unpack(source, core.host_view(output) if output.is_cuda else output)

    return Plan("all_gather", signature, tensor, [tensor], outputs, deliver, staged=True)


def _warn_of_spare_outputs(given: int, members: int) -> None:
    message = (
        f"all_gather gets a list of {given} tensors for a group of {members}. torch does not compare the two, and "
        f"only the first {members} get meaningful numbers."
    )
    fix = "Make one tensor for each member: `dist.get_world_size(group)`."
    records.write_finding(Finding("collective-mismatch", "warning", message, usercode.user_line(), fix=fix))


def all_gather_flat(
    seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, coalesced: bool = False
) -> Plan:
    layout: refusals.Layout = "any" if coalesced else "contiguous"
    signature = _checked("all_gather", inputs, layout=layout)
    refusals.check("all_gather", outputs, layout)
    for output, tensor in zip(outputs, inputs, strict=True):
        refusals.check_multiple("all_gather_into_tensor", output, tensor, seat.size)
        if coalesced:
            _warn_of_flat_strides("all_gather_into_tensor", output, tensor)

    def deliver(sources: Payloads) -> None:
        for index, output in enumerate(outputs):
            for source, row in zip(sources, _rows(output, seat.size), strict=True):
                payloads.unpack(source, row, index)

    return Plan("all_gather", signature, inputs[0], inputs, outputs, deliver)


def gather(seat: Seat, outputs: Sequence[Tensor], tensor: Tensor, root: int, *, flat: bool = False) -> Plan:
    signature = _checked("gather", [tensor])._replace(root=_root(seat, root))
    if seat.number != root:
        return Plan("gather", signature, tensor, [tensor], [], lambda sources: None)
    if flat:
        refusals.check("gather", outputs)
        refusals.check_multiple("gather_into_tensor", outputs[0], tensor, seat.size)
    else:
        _check_root_list("gather", outputs, tensor, seat)

    def deliver(sources: Payloads) -> None:
        rows = _rows(outputs[0], seat.size) if flat else map(layouts.memory, outputs)
        for source, row in zip(sources, rows, strict=True):
            payloads.unpack(source, row)

    return Plan("gather", signature, tensor, [tensor], outputs, deliver)


def scatter(seat: Seat, output: Tensor, inputs: Sequence[Tensor], root: int) -> Plan:
    signature = _checked("scatter", [output], layout="any")._replace(root=_root(seat, root))
    layouts.warn_if_misread("scatter", [output])
    if seat.number == root:
        _check_root_list("scatter", inputs, output, seat)

    def deliver(sources: Payloads) -> None:
        payloads.unpack(sources[root], layouts.memory(output), seat.number)

    return Plan("scatter", signature, output, inputs, [output], deliver)


def reduce_scatter(seat: Seat, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction) -> Plan:
    signature = _checked("reduce_scatter", [output], reduction)
    refusals.check_on_gpu("reduce_scatter", inputs)
    refusals.check("reduce_scatter", inputs, "any")
    refusals.check_list("reduce_scatter", inputs, output, seat.size, seat.number)
    if len({tensor.numel() for tensor in inputs}) > 1:  # one reduction for each member, straight from the inputs
        signature = signature._replace(counts=tuple(tensor.numel() for tensor in inputs))
        layouts.warn_if_misread("reduce_scatter", inputs, output)

    def deliver(sources: Payloads) -> None:
        reduction.run(sources, core.host_view(output), skip=sources[0].offsets[seat.number])

    return Plan("reduce_scatter", signature, output, inputs, [output], deliver, reduction, staged=True)


def reduce_scatter_flat(seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor], reduction: Reduction) -> Plan:
    refusals.check_on_gpu("reduce_scatter", inputs)
    signature = _checked("reduce_scatter", outputs, reduction, "any")
    refusals.check("reduce_scatter", inputs, "any")
    for output, tensor in zip(outputs, inputs, strict=True):
        refusals.check_multiple("reduce_scatter_tensor", tensor, output, seat.size)
        _warn_of_flat_strides("reduce_scatter_tensor", tensor, output)

    def deliver(sources: Payloads) -> None:
        for index, output in enumerate(outputs):
            reduction.run(sources, layouts.memory(output), index, seat.number * output.nbytes)

    return Plan("reduce_scatter", signature, inputs[0], inputs, outputs, deliver, reduction)


def all_to_all(seat: Seat, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, flat: bool = False) -> Plan:
    refusals.check_list("all_to_all", inputs, inputs[0], seat.size)
    refusals.check_list("all_to_all", outputs, inputs[0], seat.size)
    signature = _checked("all_to_all", inputs)._replace(expects=tuple(output.numel() for output in outputs))
    refusals.check("all_to_all", outputs)
    if not flat:
        refusals.check_alike("all_to_all", [*inputs, *outputs])

    def deliver(sources: Payloads) -> None:
        for source, output in zip(sources, outputs, strict=True):
            payloads.unpack(source, layouts.memory(output), seat.number)

    return Plan("all_to_all", signature, inputs[0], inputs, outputs, deliver)


def all_to_all_flat(seat: Seat, output: Tensor, tensor: Tensor, received: list[int], sent: list[int]) -> Plan:
    refusals.check("all_to_all", [tensor, output])
    plan = all_to_all(seat, _split(output, received, seat.size), _split(tensor, sent, seat.size), flat=True)
    plan.unsplit = tensor
    return plan


def send(tensor: Tensor, peer: int) -> Plan:
    signature = _checked("send", [tensor], layout="dense")._replace(operation="transfer")
    return Plan("send", signature, tensor, [tensor], [], lambda sources: None, peer=peer)


def recv(tensor: Tensor, peer: int) -> Plan:
    signature = _checked("recv", [tensor], layout="dense")._replace(operation="transfer")
    return Plan(
        "recv", signature, tensor, [], [tensor], lambda got: payloads.unpack(got[0], layouts.memory(tensor)), peer=peer
    )


def _checked(
    call: str, tensors: Sequence[Tensor], reduction: Reduction | None = None, layout: refusals.Layout = "contiguous"
) -> Signature:
    refusals.check(call, tensors, layout)
    first = tensors[0]
    if reduction:
        refusals.check_reduction(call, reduction, first)
    name = reduction.name.removeprefix("PREMUL_") if reduction else ""
    counts = tuple(tensor.numel() for tensor in tensors)
    return Signature(call, refusals.dtype_name(first), counts, first.element_size(), reduction=name)


def _root(seat: Seat, root: int) -> int:
    if not 0 <= root < seat.size:
        refusals.refuse(ValueError(f"invalid root rank: {root}"), "peer", "")
    return seat.members[root]


def _check_root_list(call: str, tensors: Sequence[Tensor], own: Tensor, seat: Seat) -> None:
    refusals.check_list(call, tensors, own, seat.size)
    refusals.check_shapes(call, tensors, own)
    refusals.check(call, tensors, "any")
    layouts.warn_if_misread(call, tensors, own)


def _warn_of_flat_strides(call: str, whole: Tensor, piece: Tensor) -> None:
    """The members' pieces lie end to end in memory, which is right only if the first dimension is the outermost."""
    for tensor in (whole, piece):
        if not layouts.is_contiguous(tensor):
            layouts.warn(call, tensor)


def _rows(tensor: Tensor, count: int) -> Sequence[Tensor]:
    return layouts.memory(tensor).reshape(count, tensor.numel() // count).unbind()


def _split(tensor: Tensor, sizes: list[int], members: int) -> Sequence[Tensor]:
    if not tensor.dim():
        error = IndexError("Dimension specified as 0 but tensor has no dimensions")
        refusals.refuse(error, "pair", "all_to_all", tensor)
    problems = {
        "Tensor's dim 0 does not divide equally across group size": not sizes and len(tensor) % members,
        "Number of tensor splits not equal to group size": sizes and len(sizes) != members,
        "Split sizes must be non-negative": sizes and min(sizes) < 0,
        "Split sizes doesn't match total dim 0 size": sizes and sum(sizes) != len(tensor),
    }
    for text, applies in problems.items():
        if applies:
            refusals.refuse(RuntimeError(text), "pair", "all_to_all", tensor)
    with torch.no_grad():
        return tensor.split(sizes or [len(tensor) // members] * members)
