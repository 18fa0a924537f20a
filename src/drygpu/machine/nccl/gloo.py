"""gloo groups run on the real gloo. Their calls are reported to the arbiter, and GPU tensors go in as aliases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from drygpu.machine import core
from drygpu.machine.nccl import announcements, group, link, mirror, pending, work
from drygpu.machine.nccl.collectives import Plan, Seat
from drygpu.machine.nccl.sites import Stack
from drygpu.protocol import wire

# A program that sets a shorter timeout may mean to catch it, so such a wait is never reported as a hang.
SHORTEST_WATCHED = timedelta(seconds=30)


class GlooWork:
    def __init__(self, operation: link.Operation, watched: bool, on_gpu: _OnGpu | None = None) -> None:
        self._operation, self._watched, self._on_gpu = operation, watched, on_gpu

    def wait(self, original: Callable[..., bool], timeout: timedelta | None) -> bool:
        if self._on_gpu is not None:
            self._on_gpu.wait()
            return True
        link.current().poll()
        if timeout or not self._watched or self._operation.ended:
            return original()
        with link.current().blocked(self._operation, "host", values=False):
            return original()

    def is_completed(self, original: Callable[[], bool]) -> bool:
        return original() if self._on_gpu is None else self._on_gpu.real.is_completed()

    def escapes(self) -> None:
        pass


class _OnGpu(pending.Pending):
    """A gloo call on GPU tensors. gloo's own threads write the result, and kernels that use it wait until they have."""

    real: Any
    watched: bool

    def ready(self) -> bool:
        return self.real.is_completed() and self.operation.ended

    def _block(self, how: link.How) -> None:
        try:
            GlooWork(self.operation, self.watched).wait(lambda: _plain_wait(self.real), None)
        finally:
            self.settle()


_plain_wait = dist.Work.wait


class GlooGroup:
    def __init__(self, name: str, seat: Seat, timeout: timedelta) -> None:
        self.name, self.seat = name, seat
        self.watched = timeout >= SHORTEST_WATCHED

    def run(self, call: str, arguments: dict[str, Any], kernel: Callable[[dict[str, Any]], Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        gpu = [tensor for tensor in tensors if tensor.is_cuda]
        if gpu and call != "barrier":
            return self._run_on_gpu(call, arguments, kernel, gpu)
        result = kernel(tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments) if gpu else arguments)
        if operation := self._post(call, arguments):
            work.adopt(dist.Work.unbox(_boxed_work(result)), GlooWork(operation, self.watched))
        return result

    def _run_on_gpu(
        self, call: str, arguments: dict[str, Any], kernel: Callable[[dict[str, Any]], Any], gpu: list[torch.Tensor]
    ) -> Any:
        if call in ("send", "recv"):
            raise RuntimeError("writev: Bad address (gloo cannot send or receive a CUDA tensor)")
        dense = [tensor for tensor in gpu if not tensor.is_sparse]
        pending.collect()
        pending.need(dense)
        hosts = {id(tensor): tensor.cpu() if tensor.is_sparse else core.host_view(tensor) for tensor in gpu}
        announcements.collective(call, [hosts[id(tensor)] for tensor in dense], self.seat.members, Stack())
        result = kernel(tree_map_only(torch.Tensor, lambda tensor: hosts.get(id(tensor), tensor), arguments))
        real, operation = dist.Work.unbox(_boxed_work(result)), self._post(call, arguments)
        assert operation is not None
        first = next(iter(arguments.values()))  # every operator's outputs come first
        outputs = [leaf for leaf in tree_leaves(first) if leaf.is_cuda and not leaf.is_sparse]
        on_gpu = _OnGpu(operation, outputs, lambda: None, group=self, device=gpu[0].device.index, awaited=True)
        on_gpu.real, on_gpu.watched = real, self.watched
        if len(dense) < len(gpu):
            on_gpu.wait()
            for tensor, reduced in zip(gpu, real.result(), strict=True):
                tensor.copy_(reduced.to(tensor.device))
        boxed = work.finished(tree_leaves(first), GlooWork(operation, self.watched, on_gpu)).boxed()
        return (first, boxed) if isinstance(result, tuple) else boxed

    def _post(self, call: str, arguments: dict[str, Any]) -> link.Operation | None:
        if call == "recv" and "src" not in arguments:
            return None  # any rank may send, so the arbiter counts this one as running and never blames it for a hang
        peer = arguments["dst"] if call == "send" else arguments["src"] if call == "recv" else None
        channel, seat = group.channel_of(self.name, self.seat, call, peer, arguments.get("tag", 0))
        signature = wire.Signature(call if peer is None else "transfer")
        link.current().poll()
        return link.current().post([wire.Part(channel._replace(gloo=True), seat, call, signature)], Stack())

    def close(self, *, wait: bool) -> None:
        for call in pending.of(self):
            call.settle(abandon=True)


class MirroredGroup(GlooGroup):
    """gloo needs every rank to run. With mirrored ranks, its calls go through the arbiter as NCCL's do, and block."""

    def submit(self, plan: Plan, tag: int) -> Any:
        pending.need((*plan.inputs, *plan.outputs))
        with pending.on_host():
            payload = link.current().outbox.pack(plan.host_inputs())
        channel, seat = group.channel_of(self.name, self.seat, plan.call, plan.peer, tag)
        part = wire.Part(channel._replace(gloo=True), seat, plan.call, plan.signature, payload)
        fill = group.filling(self.seat, plan, [plan], [part])
        operation = link.current().post([mirror.narrowed(part)], Stack())
        call = pending.Pending(
            operation, plan.outputs, lambda: fill((operation.payloads or [()])[0]), group=self, device=0, awaited=True
        )
        if plan.peer is None:  # wait now: using a CPU tensor does not wait for it, nor does a wait() in torch's C++
            call.wait("host")
        return work.finished(list(plan.outputs), _HostWork(call))


class _HostWork(group.NcclWork):
    def wait(self, original: Callable[..., bool], timeout: timedelta | None) -> bool:
        if self.call is not None:
            self.call.wait("host")
        return True


def _boxed_work(result: Sequence[Any] | Any) -> Any:
    return result[-1] if isinstance(result, tuple) else result
