"""The hooks in DDP and the optimizers that drive the watchers. They go in when a process first joins a group."""

from __future__ import annotations

import collections
import functools
import weakref
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from drygpu.machine import backward, optimizer_step, patch, values
from drygpu.machine.nccl import announcements, link, mirror
from drygpu.machine.nccl.collectives import Plan
from drygpu.machine.nccl.sites import Stack
from drygpu.machine.observe import (
    batches,
    clipping,
    copies,
    cut_gradients,
    handlers,
    layouts,
    loaders,
    padding,
    shared_files,
    ungraded,
)
from drygpu.machine.observe.ddp import Replica

_replicas: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
_wrapped: collections.Counter[str] = collections.Counter()  # in each group: every member counts alike


def joined() -> None:
    _install()
    for memory in (_replicas, _wrapped):
        memory.clear()
    for part in (batches, copies, cut_gradients, loaders, padding, shared_files, ungraded):
        part.forget()


@functools.cache
def _install() -> None:
    for part in (clipping, loaders, padding, shared_files, ungraded):
        part.install()
    announcements.collective.listeners.append(lambda *call: handlers.calling())
    backward.before.listeners.append(cut_gradients.before_backward)
    backward.after.listeners.append(_after_backward)
    optimizer_step.before.listeners.append(_before_step)
    announcements.leaving.listeners.append(_leaving)
    announcements.collective.listeners.append(batches.see_collective)
    announcements.collective.listeners.append(padding.see_collective)
    announcements.planned.listeners.append(cut_gradients.see_collective)
    announcements.planned.listeners.append(layouts.see_collective)
    if values.shapes_only:
        announcements.planned.listeners.append(_planned)
    announcements.posted.listeners.append(shared_files.see_calls)
    patch.observe(DistributedDataParallel, "_ddp_init_helper", after=_wrapping)
    patch.observe(DistributedDataParallel, "_pre_forward", before=_before_forward)


def _wrapping(caller: FrameType, result: None, ddp: Any, *arguments: Any, **named: Any) -> None:
    group = ddp.process_group
    if link.existing() and group in dist.distributed_c10d._world.pg_group_ranks:
        _wrapped[group.group_name] += 1
        members = mirror.among(tuple(dist.get_process_group_ranks(group)))
        _replicas[ddp] = Replica(ddp, (group.group_name, _wrapped[group.group_name]), members)


def _before_forward(caller: FrameType, ddp: Any, /, *inputs: Any, **named: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (replica := _replicas.get(ddp)):
        replica.forward(ddp)
        if ddp.training and len(replica.members) > 1:
            batches.see_inputs(replica.key, replica.members, (inputs, named))


def _planned(plan: Plan, members: tuple[int, ...], stack: Stack) -> None:
    if stack.from_python and not stack.passes_through("/torch/nn/"):
        for replica in list(_replicas.values()):
            replica.see_call_by_hand((*plan.inputs, *plan.outputs))


def _after_backward() -> None:
    padding.after_backward(during_pass=loaders.latest is not None)
    copies.after_backward()
    for replica in list(_replicas.values()):
        if len(replica.members) > 1:
            replica.after_backward()


def _before_step(optimizer: Any, closure: object) -> None:
    if not torch.compiler.is_compiling() and link.existing():
        loaders.stepped(optimizer)
        copies.before_step(optimizer)
        for replica in list(_replicas.values()):
            if len(replica.members) > 1:
                replica.before_step(optimizer)


def _leaving() -> None:
    for replica in list(_replicas.values()):
        replica.leaving()
