"""Putting a model back as it was after a load that failed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from drygpu.placement.contents import own_tensors


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Undo changes to the model's extra state, attributes, parameters and buffers if the block raises."""
    modules = list(model.modules())
    tables = [table for module in modules for table in (vars(module), module._parameters, module._buffers)]
    tensors = {id(tensor): tensor for module in modules for _, tensor in own_tensors(module)}
    steps = [_save_extra_state(module) for module in modules if _has_extra_state(module)]
    steps += [_save_table(table) for table in tables if isinstance(table, dict)]  # TorchScript's are not
    steps += map(_save_tensor, tensors.values())
    try:
        yield
    except BaseException:
        for restore in steps:
            restore()
        raise


def _has_extra_state(module: nn.Module) -> bool:
    methods = (getattr(type(module), name) for name in ("get_extra_state", "set_extra_state"))
    return not any(method.__module__ in (nn.Module.__module__, torch.jit.ScriptModule.__module__) for method in methods)


def _save_extra_state(module: nn.Module) -> Callable[[], None]:
    state = module.get_extra_state()
    with contextlib.suppress(TypeError, RuntimeError):  # state that cannot be copied is handed back as it is
        state = copy.deepcopy(state)
    return lambda: module.set_extra_state(state)


def _save_table(table: dict[str, Any]) -> Callable[[], None]:
    saved = dict(table)

    def restore() -> None:
        table.clear()
        table.update(saved)

    return restore


def _save_tensor(tensor: torch.Tensor) -> Callable[[], None]:
    """The tensor and its memory keep their identity, because optimizers and views refer to them."""
    cls, data = type(tensor), tensor.data
    memory = data.to_local() if hasattr(data, "to_local") else data  # this rank's shard of a DTensor
    values = memory.to("cpu", copy=True) if _can_be_loaded_into(memory) else None

    def restore() -> None:
        with torch.inference_mode(data.is_inference()):
            if values is not None:
                memory.copy_(values)
            if memory is data and not data.is_meta:
                tensor.data = data
        if type(tensor) is not cls:  # a lazy parameter changes its class when it gets a shape
            tensor.__class__ = cls

    return restore


def _can_be_loaded_into(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return False
    if tensor.layout != torch.strided or type(tensor) is not torch.Tensor:
        return True
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return not is_expanded and tensor.untyped_storage().nbytes() > 0  # FSDP frees the memory under its views
