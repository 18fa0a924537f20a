"""TorchScript compiles a function's source, and cannot compile a wrapper. This tells it what to compile instead."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin


def keep(owner: Any, name: str, instead: Callable[..., Any] | None = None) -> None:
    """Call once `owner.name` is wrapped."""
    wrapper = getattr(owner, name)
    plain = instead or inspect.unwrap(wrapper)
    if inspect.isfunction(plain):
        wrapper.__prepare_scriptable__ = lambda: plain
    else:
        _register_builtin(wrapper, f"aten::{name}")


def no_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input


def norm_by_sample(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In place of `batch_norm`. The statistics of a batch depend on how it is split, and those of a sample do not."""
    if not training:
        return torch.batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps, False)
    scale = weight if weight is None else weight.to(input.dtype)
    shift = bias if bias is None else bias.to(input.dtype)
    return torch.group_norm(input, 1, scale, shift, eps).to(input.dtype)
