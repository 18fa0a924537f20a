"""What each block of GPU memory is for. A block counts as activations until it is given another role."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from drygpu.findings import ROLES, Role
from drygpu.machine import core

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def give(role: Role, tensors: Iterable[object], *, if_unknown: bool = False) -> None:
    """Whatever is no tensor is passed over."""
    number = ROLES.index(role)
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            if (
                type(tensor) not in _PLAIN
                and isinstance(tensor, torch.Tensor)
                and is_traceable_wrapper_subclass(tensor)
            ):
                give(role, (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]), if_unknown=if_unknown)
            elif isinstance(tensor, torch.Tensor) and tensor.is_cuda and torch._C._has_storage(tensor):
                core.native.set_role(tensor._cdata, number, if_unknown)


def give_to_new_blocks(role: Role) -> None:
    """For those that this thread allocates from now on."""
    core.native.set_role_of_new_blocks(ROLES.index(role))
