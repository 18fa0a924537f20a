"""The hooks in DDP and the optimizers that drive the watchers. They go in when a process first joins a group."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from drygpu.machine.nccl import link
from drygpu.machine.observe import batches, loaders
from drygpu.machine.observe.ddp import Replica

_replicas: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
_wrapped: collections.Counter[str] = collections.Counter()  # in each group: every member counts alike


def joined() -> None:
    _install()
    for memory in (_replicas, _wrapped):
        memory.clear()
    batches.forget()
    loaders.forget()


def leaving() -> None:
    for replica in list(_replicas.values()):
        replica.leaving()


@functools.cache
def _install() -> None:
    loaders.install()
    register_optimizer_step_pre_hook(_before_step)
    plain_setup, plain_pre_forward = DistributedDataParallel._ddp_init_helper, DistributedDataParallel._pre_forward

    @functools.wraps(plain_setup)
    def _ddp_init_helper(self: Any, *arguments: Any, **named: Any) -> None:
        plain_setup(self, *arguments, **named)
        group = self.process_group
        if link.existing() and group in dist.distributed_c10d._world.pg_group_ranks:
            _wrapped[group.group_name] += 1
            members = tuple(dist.get_process_group_ranks(group))
            _replicas[self] = Replica(self, (group.group_name, _wrapped[group.group_name]), members)

    @functools.wraps(plain_pre_forward)
    def _pre_forward(self: Any, /, *inputs: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and (replica := _replicas.get(self)):
            replica.forward(self)
            if self.training and len(replica.members) > 1:
                batches.see_inputs(replica.key, replica.members, (inputs, named))
        return plain_pre_forward(self, *inputs, **named)

    DistributedDataParallel._ddp_init_helper, DistributedDataParallel._pre_forward = _ddp_init_helper, _pre_forward


def _before_step(optimizer: Any, *_: object) -> None:
    if not torch.compiler.is_compiling() and link.existing():
        loaders.stepped(optimizer)
        for replica in list(_replicas.values()):
            if len(replica.members) > 1:
                replica.before_step(optimizer)
