"""An NCCL process group: its communicators, the order of its calls, and its batches."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from drygpu.machine import core, roles
from drygpu.machine.cuda import allowance
from drygpu.machine.nccl import announcements, link, mirror, pending, refusals, variables, work
from drygpu.machine.nccl.collectives import Payloads, Plan, Seat
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.rules.dtypes import name_of
from drygpu.protocol import wire
from drygpu.protocol.observations import Communicator, GpuChoice
from drygpu.protocol.shapes import Values

_ZERO = wire.Payload((0, 4), bytes(4))  # what a barrier reduces
_POLL = 0.001  # seconds that is_completed() waits, so that a loop over it leaves the processor to the other ranks
_DUPLICATE = (
    "NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)\n"
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
    "Duplicate GPU detected : rank {} and rank {} both on CUDA device {}. Multiple Ranks are using the same GPU."
)


class NcclWork:
    """wait() orders the stream after the call. It blocks the host only where NCCL's does."""

    def __init__(self, call: pending.Pending | None = None, *, blocks: bool = False) -> None:
        self.call = call  # None while its batch is open
        self._blocks = blocks

    def wait(self, original: Callable[..., bool], timeout: timedelta | None) -> bool:
        if self.call is None:
            return True
        self.call.hold_stream()
        if timeout and not link.current().wait_at_most(self.call.operation, timeout.total_seconds()):
            cast(Group, self.call.group).close(wait=False)  # torch aborts the communicator, and so frees the stream
            milliseconds = round(timeout.total_seconds() * 1000)
            raise dist.DistBackendError(f"Watchdog caught collective operation timeout: ran for {milliseconds} ms")
        if self._blocks or self.call.operation.ended:
            self.call.wait("host")
        if self._blocks:  # the host has then waited for all that came before the call on its stream
            torch.cuda.current_stream(self.call.device).query()
        return True

    def is_completed(self, original: Callable[[], bool]) -> bool:
        if self.call is None or not link.current().wait_at_most(self.call.operation, _POLL):
            return False
        self.call.order()
        self.call.wait()
        return True

    def escapes(self) -> None:
        if self.call is not None:
            self.call.awaited = True
            self.call.order()

    def exception(self) -> None:
        """A failed call ends the process, so no Work holds an error."""

    def is_success(self) -> bool:
        raise NotImplementedError("WorkNCCL::isSuccess() is deprecated")

    def get_future_result(self) -> Any:
        self.escapes()
        future: Any = torch.futures.Future()
        future.set_result(0)  # WorkResult.SUCCESS
        return future


class Group:
    def __init__(self, name: str, seat: Seat, bound: int | None) -> None:
        self.name, self.seat = name, seat
        self.closed = False
        self._bound = bound
        self._communicators: dict[int, int] = {}  # by device, each communicator's number in order of creation
        self._pairs: set[int] = set()  # the peers with which there is a communicator for single sends and receives
        self._used_devices: set[int] = set()
        self._last: dict[object, link.Operation] = {}  # the latest operation on each of NCCL's own streams
        self._batch: list[tuple[Plan, NcclWork]] | None = None
        self._coalesced: list[NcclWork] = []
        self._blocking_wait = variables.is_on("BLOCKING_WAIT")
        self.checks_for_nan = variables.is_on("NAN_CHECK")
        self.compares_calls = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self.collectives = self.splits = 0  # how many this rank has made

    def barrier_device(self, device_ids: Sequence[int]) -> int:
        """The GPU on which torch runs a barrier. The current device plays no part in the choice."""
        fallback = self.seat.members[self.seat.number] % max(core.device_count(), 1)
        choices = (*device_ids, self._bound, min(self._used_devices, default=fallback))
        return next(index for index in choices if index is not None)

    @property
    def is_connected(self) -> bool:
        return bool(self._communicators)

    def compare(self, operator: str, plan: Plan) -> None:
        """With TORCH_DISTRIBUTED_DEBUG=DETAIL, the hosts meet before each collective and compare their calls."""
        if plan.peer is not None:
            return
        mine = f"OpType={operator.rstrip('_').upper()}"
        has_one_tensor = len(plan.signature.counts) == 1 and "coalesced" not in operator
        if has_one_tensor and plan.call not in ("all_to_all", "barrier"):
            mine += f", TensorShape={list(plan.subject.shape)}, TensorDtypes={name_of(plan.subject.dtype)}"
        channel = wire.Channel(self.name, self.seat.members, "connect", wire.COMPARISON, gloo=True)
        for seat, theirs in enumerate(meet(channel, self.seat.number, plan.call, mine.encode())):
            if theirs.decode() != mine:
                error = RuntimeError(
                    f"Detected mismatch between collectives on ranks. Rank {self.seat.number} is running collective: "
                    f"CollectiveFingerPrint({mine}), but Rank {seat} is running collective: "
                    f"CollectiveFingerPrint({theirs.decode()})."
                )
                same_call = theirs.decode().partition(",")[0] == mine.partition(",")[0]
                refusals.refuse(error, "mismatch", plan.call, plan.subject if same_call else None)

    def submit(self, plan: Plan, device: int | None = None) -> Any:
        device = plan.subject.device.index if device is None else device
        if self.closed:
            raise dist.DistBackendError("NCCL communicator was aborted: its group was destroyed, or a wait timed out.")
        if self._bound not in (None, device):
            error = dist.DistBackendError(
                f"Tensor found on device cuda:{device} but backend constrained to cuda:{self._bound}: "
                "Attempt to perform collective on tensor not on device passed to init_process_group"
            )
            choice = self._choice(device)
            refusals.refuse(error, "bound-device", plan.call, plan.subject, bound=self._bound, choice=choice)
        if plan.peer is not None and not 0 <= plan.peer < self.seat.size:
            refusals.refuse(refusals.invalid_argument(f"invalid peer {plan.peer}"), "peer", plan.call)
        if self.checks_for_nan:
            refusals.check_for_nan(plan.call, plan.inputs)
        self.collectives += plan.peer is None
        behaviour = NcclWork(blocks=self._blocking_wait or plan.call == "barrier")
        if self._batch is not None and plan.peer is not None:
            self._batch.append((plan, behaviour))
        else:
            behaviour.call = self._post([plan], device, batched=False)
            if self._batch is not None:
                self._coalesced.append(behaviour)
        return work.finished(list(plan.outputs or plan.inputs), behaviour)

    def start_batch(self) -> None:
        self._batch, self._coalesced = [], []

    def end_batch(self) -> Any:
        batch, self._batch = self._batch or [], None
        call = self._coalesced[-1].call if self._coalesced else None
        if plans := [plan for plan, _ in batch]:
            call = self._post(plans, plans[0].subject.device.index, batched=True)
        for _, behaviour in batch:
            behaviour.call = call
        outputs = [output for plan in plans for output in plan.outputs]
        return work.finished(outputs, NcclWork(call, blocks=self._blocking_wait))

    def connect(self, device: int, call: str, subject: torch.Tensor | None = None) -> int:
        """Make this device's communicator if need be. The nth that a rank makes meets the nth of each other rank."""
        if device not in self._communicators:
            with torch.cuda.device(device):  # refuses a GPU that is not there
                pass
            channel = wire.Channel(self.name, self.seat.members, "connect")
            self._meet(channel, self.seat.number, device, call, subject)
            self._communicators[device] = len(self._communicators)
            allowance.count_communicators(device, 1)
        return self._communicators[device]

    def _connect_pair(self, peer: int, device: int, plan: Plan) -> None:
        if peer not in self._pairs and peer != self.seat.number:
            seats = sorted((self.seat.number, peer))
            channel = wire.Channel(self.name, tuple(self.seat.members[seat] for seat in seats), "connect", wire.PAIR)
            self._meet(channel, seats.index(self.seat.number), device, plan.call, plan.subject)
            self._pairs.add(peer)

    def _meet(self, channel: wire.Channel, seat: int, device: int, call: str, subject: torch.Tensor | None) -> None:
        choice = self._choice(device)
        link.current().note(Communicator(self.name, choice))
        data = json.dumps([link.settings.node, core.physical_index(device), choice.current]).encode()
        on_gpu: dict[tuple[int, int], dict[int, int]] = {}  # its ranks, and the current device of each
        for rank, theirs in zip(mirror.among(channel.members), meet(channel, seat, call, data, subject), strict=True):
            node, gpu, current = json.loads(theirs)
            on_gpu.setdefault((node, gpu), {})[rank] = current
        for (_, gpu), ranks in on_gpu.items():
            if len(twins := list(ranks)) > 1:
                error = dist.DistBackendError(_DUPLICATE.format(twins[1], twins[0], gpu))
                # Every member fails. All report the current device of the same rank, so that they get one diagnosis.
                choice, bystander = choice._replace(current=ranks[twins[-1]]), channel.members[seat] not in twins
                refusals.refuse(
                    error, "duplicate-gpu", call, subject, choice=choice, twins=tuple(twins), bystander=bystander
                )
        announcements.connected(device)

    def _choice(self, device: int) -> GpuChoice:
        current, local_rank = torch.cuda.current_device(), os.environ.get("LOCAL_RANK")
        return GpuChoice(device, current, core.device_count(), link.init_line, local_rank, tuple(self._communicators))

    def _post(self, plans: Sequence[Plan], device: int, *, batched: bool) -> pending.Pending:
        first = plans[0]
        lane: object
        number: int | None
        if first.peer is None or batched or self._bound is not None:
            lane = number = self.connect(device, first.call, None if first.call == "barrier" else first.subject)
        else:
            self._connect_pair(first.peer, device, first)
            lane, number = ("pair", first.peer), None
        self._used_devices.add(device)
        pending.collect()
        tensors = [tensor for plan in plans for tensor in (*plan.inputs, *plan.outputs)]
        pending.need(tensors)
        roles.give("communication", tensors, if_unknown=True)
        stack = Stack()
        if first.peer is None:
            announcements.planned(first, self.seat.members, stack)
        with pending.on_host():
            parts = [self._part(plan, number, stack) for plan in plans]
        fillings = [filling(self.seat, plan, plans, parts) for plan in plans]
        after = pending.holding_stream(device) + ([self._last[lane]] if lane in self._last else [])
        self._last[lane] = operation = link.current().post(list(map(mirror.narrowed, parts)), stack, after)

        def deliver() -> None:
            for fill, sources in zip(fillings, operation.payloads or (), strict=True):
                fill(sources)

        outputs = [output for plan in plans for output in plan.outputs]
        awaited, line = not stack.from_python, stack.lines[0].location() if stack.user else None
        call = pending.Pending(
            operation, outputs, deliver, group=self, device=device, awaited=awaited, name=first.call, line=line
        )
        if first.call == "barrier":
            for each in pending.of():
                each.ordered = True
        if not all(output.is_cuda for output in outputs):
            call.wait("host")  # as any copy to the host does
        return call

    def _part(self, plan: Plan, communicator: int | None, stack: Stack) -> wire.Part:
        """`communicator` is None for the one that a pair of ranks makes for its single sends and receives."""
        inputs = plan.host_inputs()
        payload = _ZERO if plan.call == "barrier" else link.current().outbox.pack(inputs)
        if plan.peer is None:
            announcements.collective(plan.call, inputs, mirror.among(self.seat.members), stack)
        number = 0 if communicator is None else communicator + (plan.peer is not None)
        channel, seat = channel_of(self.name, self.seat, plan.call, plan.peer, number)
        return wire.Part(channel, seat, plan.call, plan.signature, payload, core.origin(plan.subject))

    def close(self, *, wait: bool) -> None:
        """Shutting a communicator down waits for what was enqueued on it. Aborting it does not."""
        for device in () if self.closed else self._communicators:
            allowance.count_communicators(device, -1)
        self.closed = True
        for call in pending.of(self):
            if wait or call.ready():
                with contextlib.suppress(dist.DistBackendError):  # a peer crashed, which is reported there
                    call.wait("host")
            else:
                call.settle(abandon=True)


def meet(
    channel: wire.Channel, seat: int, call: str, data: bytes = b"", subject: torch.Tensor | None = None
) -> list[bytes]:
    """Block until every member is here, and return the data that each live one brought."""
    origin = None if subject is None else core.origin(subject)
    part = wire.Part(channel, seat, call, wire.Signature("connect"), wire.Payload(data=data), origin)
    operation = link.current().post([mirror.narrowed(part)], Stack())
    link.current().wait(operation, "host")
    return [payload.data for payload in (operation.payloads or [()])[0]]


def channel_of(group: str, seat: Seat, call: str, peer: int | None, number: int) -> tuple[wire.Channel, int]:
    """The channel on which a call is matched, and this rank's seat on it. `peer` is None for a collective."""
    members, me = seat
    if peer is None:
        return wire.Channel(group, members, "collective", number), me
    receives = call == "recv"
    ends = (members[peer], members[me]) if receives else (members[me], members[peer])
    return wire.Channel(group, ends, "transfer", number), int(receives)


def filling(seat: Seat, plan: Plan, batch: Sequence[Plan], parts: Sequence[wire.Part]) -> Callable[[Payloads], None]:
    """The function that writes a call's outputs, given the payloads of the live ranks."""
    members, me = seat
    source = plan.signature.root if plan.call in ("broadcast", "scatter") else None
    if plan.peer is not None and mirror.is_mirrored(members[plan.peer]):
        twin = _other_half_of_ring(plan, batch)
        if twin is None:
            mirror.need_peer(members, me, plan.peer)
        fill, echo = plan.filling(mirrored=True), parts[twin].payload
        return lambda sources: fill([echo])
    if source is not None and mirror.is_mirrored(source):
        if not plan.subject.is_floating_point():  # such as sizes, token ids or a pickled object
            mirror.need(source, f"a {plan.call} of whole numbers from rank {source}")
        fill = plan.filling(mirrored=True)
        return lambda sources: fill([wire.Payload(values=Values.HOLLOW)])
    if plan.peer is not None or mirror.live is None:
        return plan.filling(mirrored=False)
    fill = plan.filling(mirrored=source is None and len(mirror.among(members)) < len(members))
    return lambda sources: fill(mirror.widened(members, sources))


def _other_half_of_ring(plan: Plan, batch: Sequence[Plan]) -> int | None:
    """In a ring every rank sends one way and receives as much from the other. Find this transfer's opposite."""
    halves = (
        position
        for position, other in enumerate(batch)
        if other.call != plan.call and other.peer != plan.peer and other.signature == plan.signature
    )
    return next(halves, None)
