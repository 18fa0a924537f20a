"""Moving anything to a device, with the parts that `.to()` leaves behind."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections import deque
from collections.abc import MutableMapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

T = TypeVar("T")

_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))


def place(obj: T, device: torch.device | str | int, *, non_blocking: bool = False) -> T:
    """Put a tensor, a module, an optimizer or a nested batch of them on `device`, and return it.

    Modules and optimizers are changed in place. That includes the tensors and layers in a module's plain attributes,
    lists and dicts. A batch comes back as a copy of the same type. Anything else is returned untouched.
    """
    if device is None:
        raise TypeError("place() needs a device, not None. `.to(None)` would silently move nothing.")
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"place() needs a device, such as 'cuda:0', not {device!r}.")
    return _Mover(torch.device(device), non_blocking).move(obj, in_place=False)


class _Mover:
    def __init__(self, device: torch.device, non_blocking: bool) -> None:
        self._device, self._non_blocking = device, non_blocking
        # By id, with the original kept alive: what was shared stays shared, and cycles end.
        self._done: dict[int, tuple[Any, Any]] = {}

    def move(self, obj: Any, *, in_place: bool) -> Any:
        """`in_place` is for what a module or an optimizer owns: others may refer to those lists and parameters."""
        if id(obj) in self._done:
            return self._done[id(obj)][1]
        if isinstance(obj, torch.Tensor):
            return self._remember(obj, self._tensor(obj, in_place))
        if isinstance(obj, nn.Module):
            return self._module(obj)
        if isinstance(obj, torch.optim.Optimizer):
            return self._optimizer(obj)
        if isinstance(obj, PackedSequence):  # whose batch_sizes must stay on the CPU
            return obj.to(self._device, non_blocking=self._non_blocking)
        if isinstance(obj, (tuple, set, frozenset)):
            return self._rebuilt(obj, in_place)
        if isinstance(obj, (MutableMapping, list, deque)):
            result = self._remember(obj, obj if in_place else _shallow_copy(obj))
            for key, item in list(obj.items() if isinstance(obj, MutableMapping) else enumerate(obj)):
                if (moved := self.move(item, in_place=in_place)) is not item:
                    result[key] = moved
            return result
        if isinstance(obj, types.SimpleNamespace) or (dataclasses.is_dataclass(obj) and not isinstance(obj, type)):
            return self._record(obj, in_place)
        if not (in_place or isinstance(obj, type)) and callable(getattr(type(obj), "to", None)):
            moved = obj.to(self._device)  # a library's own kind of batch
            return obj if moved is None else moved
        return obj

    def _remember(self, original: Any, moved: Any) -> Any:
        self._done[id(original)] = (original, moved)
        return moved

    def _tensor(self, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        if in_place and tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            # `.to()` would give a copy that no optimizer knows. Moving it as a module's parameter keeps it a leaf.
            holder = nn.ParameterList([tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)])
            moved = holder.to(self._device, non_blocking=self._non_blocking)[0]
            if isinstance(tensor, nn.Parameter) or moved.is_meta:
                return moved
            gradient, tensor.grad, tensor.data = tensor.grad, None, moved.data
            tensor.grad = None if gradient is None else gradient.to(self._device)
            return tensor
        return tensor.to(self._device, non_blocking=self._non_blocking)

    def _module(self, module: nn.Module) -> nn.Module:
        parts = [part for part in module.modules() if id(part) not in self._done]
        before = [(part, name, held) for part in parts for name, held in _own_tensors(part)]
        module.to(self._device, non_blocking=self._non_blocking)
        for part, name, held in before:  # a plain attribute may be another name for a buffer
            self._remember(held, getattr(part, name))
        for part in parts:
            self._remember(part, part)
        for part in parts:
            for name, held in list(vars(part).items()):
                is_foreign = name in _MODULE_BOOKKEEPING or isinstance(held, torch.optim.Optimizer)
                if not is_foreign and (moved := self.move(held, in_place=True)) is not held:
                    vars(part)[name] = moved
        return module

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        self._remember(optimizer, optimizer)
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                for name, held in state.items():
                    if name != "step" or counts_on_device:  # otherwise PyTorch keeps it on the CPU, to avoid a sync
                        state[name] = self.move(held, in_place=True)
        return optimizer

    def _rebuilt(self, items: Any, in_place: bool) -> Any:
        moved = [self.move(item, in_place=in_place) for item in items]
        if all(new is old for new, old in zip(moved, items, strict=True)):
            return items
        return type(items)(*moved) if hasattr(items, "_fields") else type(items)(moved)

    def _record(self, record: Any, in_place: bool) -> Any:
        result = self._remember(record, record if in_place else copy.copy(record))
        is_namespace = isinstance(record, types.SimpleNamespace)
        for name in list(vars(record)) if is_namespace else [field.name for field in dataclasses.fields(record)]:
            held = getattr(record, name, None)
            if (moved := self.move(held, in_place=in_place)) is not held:
                object.__setattr__(result, name, moved)  # frozen dataclasses too
        return result


def _own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)]


def _shallow_copy(container: Any) -> Any:
    """`copy.copy` of a mapping that keeps its entries in an attribute would share them with the original."""
    result = copy.copy(container)
    if not isinstance(container, (dict, list, deque)):
        for name, held in getattr(result, "__dict__", {}).items():
            if isinstance(held, dict):
                vars(result)[name] = copy.copy(held)
    return result
