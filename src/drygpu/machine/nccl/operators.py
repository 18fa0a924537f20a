"""The c10d:: operators. Every call of torch.distributed, from Python or from C++, comes through one of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from drygpu.machine import core, unsupported
from drygpu.machine.nccl import collectives, membership, profiling, refusals
from drygpu.machine.nccl.collectives import Plan, Seat
from drygpu.machine.nccl.gloo import MirroredGroup
from drygpu.machine.nccl.reductions import Reduction
from drygpu.protocol import records

# For each operator: the name that users know it by, and its plan, from the seat and the leading arguments.
_OPERATORS: dict[str, tuple[str, Callable[..., Plan] | None]] = {
    "allreduce_": ("all_reduce", lambda seat, tensors, op, *_: collectives.all_reduce(seat, tensors, Reduction.of(op))),
    "allreduce_coalesced_": (
        "all_reduce",
        lambda seat, tensors, op, *_: collectives.all_reduce(seat, tensors, Reduction.of(op), coalesced=True),
    ),
    "reduce_": (
        "reduce",
        lambda seat, tensors, op, root, *_: collectives.reduce(seat, _one(tensors), Reduction.of(op), root),
    ),
    "broadcast_": ("broadcast", lambda seat, tensors, root, *_: collectives.broadcast(seat, _one(tensors), root)),
    "allgather_": ("all_gather", lambda seat, lists, own, *_: collectives.all_gather(seat, _one(lists), _one(own))),
    "_allgather_base_": ("all_gather", lambda seat, out, own, *_: collectives.all_gather_flat(seat, [out], [own])),
    "allgather_into_tensor_coalesced_": (
        "all_gather",
        lambda seat, outputs, inputs, *_: collectives.all_gather_flat(seat, outputs, inputs, coalesced=True),
    ),
    "allgather_coalesced_": ("all_gather_coalesced", None),
    "gather_": (
        "gather",
        lambda seat, lists, own, root, *_: collectives.gather(seat, tree_leaves(lists), _one(own), root),
    ),
    "gather_into_tensor_": (
        "gather",
        lambda seat, output, own, root, *_: collectives.gather(seat, [output], own, root, flat=True),
    ),
    "scatter_": (
        "scatter",
        lambda seat, own, lists, root, *_: collectives.scatter(seat, _one(own), tree_leaves(lists), root),
    ),
    "reduce_scatter_": (
        "reduce_scatter",
        lambda seat, own, lists, op, *_: collectives.reduce_scatter(seat, _one(own), _one(lists), Reduction.of(op)),
    ),
    "_reduce_scatter_base_": (
        "reduce_scatter",
        lambda seat, own, whole, op, *_: collectives.reduce_scatter_flat(seat, [own], [whole], Reduction.of(op)),
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda seat, outputs, inputs, op, *_: collectives.reduce_scatter_flat(seat, outputs, inputs, Reduction.of(op)),
    ),
    "alltoall_": ("all_to_all", lambda seat, outputs, inputs, *_: collectives.all_to_all(seat, outputs, inputs)),
    "alltoall_base_": ("all_to_all", lambda seat, *given: collectives.all_to_all_flat(seat, *given[:4])),
    "barrier": ("barrier", lambda seat, tensor, *_: collectives.barrier(tensor)),
    "send": ("send", lambda seat, tensors, peer, *_: collectives.send(_one(tensors), peer)),
    "recv_": ("recv", lambda seat, tensors, peer, *_: collectives.recv(_one(tensors), peer)),
    "recv_any_source_": ("recv", None),
}
_MISSING = {"allgather_coalesced_": "allgather_coalesced", "recv_any_source_": "recvAnysource"}
_Key = torch._C.DispatchKey
_ON_HOST = {_Key.CPU: _Key.CPU, _Key.CUDA: _Key.CPU, _Key.SparseCPU: _Key.SparseCPU, _Key.SparseCUDA: _Key.SparseCPU}


def install() -> None:
    """Register just above the backends' kernels. Those stay in place for `redispatch`, which releases the GIL.

    gloo's threads take the GIL while they hold the lock of its queue, so a call that kept it would deadlock.
    """
    library = core.library("c10d")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name != "c10d::check_for_nan":
            keys = {key for key in _ON_HOST if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}
            if _Key.CUDA in keys:
                operator = _Operator(name.removeprefix("c10d::"), keys)
                library.impl(name, operator.kernel(), "BackendSelect", with_keyset=True)


class _Operator:
    def __init__(self, name: str, keys: set[Any]) -> None:
        self._name, self._keys = name, keys
        self._call, self._plan = _OPERATORS.get(name, (name, None))
        self._overload = getattr(torch.ops.c10d, name).default
        self._parameters = [argument.name for argument in self._overload._schema.arguments]
        self._returns_outputs = len(self._overload._schema.returns) == 2

    def kernel(self) -> Callable[..., Any]:
        @core.untraced
        def c10d_operator(keyset: Any, *given: Any) -> Any:
            try:
                with torch._C.DisableTorchFunction():
                    return self._run(keyset.remove(_Key.BackendSelect), given)
            except Exception as error:
                if isinstance(error, RuntimeError) or hasattr(error, "drygpu_rule"):
                    error.__traceback__ = None  # it stands for torch's error, and drygpu's frames would only bury it
                raise

        return c10d_operator

    def _run(self, keyset: Any, given: tuple[Any, ...]) -> Any:
        key = keyset.highestPriorityTypeId()
        if key not in self._keys:
            return self._overload.redispatch(keyset, *given)
        arguments = dict(zip(self._parameters, given, strict=False))
        on_gpu = key != _ON_HOST[key]
        nccl, gloo = membership.groups_of(dist.ProcessGroup.unbox(arguments["process_group"]), on_gpu=on_gpu)
        if nccl and on_gpu:
            try:
                return self._on_nccl(nccl, arguments)
            except Exception as error:
                if not isinstance(error, RuntimeError | Warning) and not hasattr(error, "drygpu_rule"):
                    records.write_fault(f"running {self._call} on NCCL")
                raise
        if isinstance(gloo, MirroredGroup):
            return self._on_mirrored_gloo(gloo, arguments)
        if gloo:
            on_host = torch._C.DispatchKeySet(_ON_HOST[key])
            return gloo.run(self._call, arguments, lambda host: self._overload.redispatch(on_host, *host.values()))
        try:
            return self._overload.redispatch(keyset, *given)
        except RuntimeError as error:
            if nccl:  # the group has no backend for the CPU
                tensor = next(leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor))
                refusals.mark(error, "cpu", self._call, tensor)
            raise

    def _on_mirrored_gloo(self, group: MirroredGroup, arguments: dict[str, Any]) -> Any:
        if self._plan is None:
            unsupported.refuse(f"gloo's {self._call} among mirrored ranks", "Run every rank, with --live-ranks.")
        given = [value for name, value in arguments.items() if name != "process_group"]
        with refusals.waived():
            plan = self._plan(group.seat, *given)
        boxed = group.submit(plan, arguments.get("tag", 0)).boxed()
        return (given[0], boxed) if self._returns_outputs else boxed

    def _on_nccl(self, group: Any, arguments: dict[str, Any]) -> Any:
        if self._name in _MISSING:
            error = NotImplementedError(f"ProcessGroupNCCL does not support {_MISSING[self._name]}")
            refusals.refuse(error, "missing", self._call)
        if self._plan is None:
            unsupported.refuse(f"the collective c10d::{self._name}, which is new to it")
        seat: Seat = group.seat
        given = [value for name, value in arguments.items() if name != "process_group"]
        device = group.barrier_device(arguments["device_ids"]) if self._name == "barrier" else None
        plan = self._plan(seat, *given)
        if group.compares_calls:
            group.compare(self._name, plan)
        boxed = group.submit(plan, device).boxed()
        profiling.record(self._name, plan, seat)
        return (given[0], boxed) if self._returns_outputs else boxed


def _one(items: list[Any]) -> Any:
    if len(items) != 1:
        text = "Expecting one tensor only but got multiple. You are probably using multiple devices under one thread."
        refusals.refuse(RuntimeError(text), "several", "")
    return items[0]
