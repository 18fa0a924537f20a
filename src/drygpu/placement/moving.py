"""Moving anything to a device, with the parts that `.to()` leaves behind."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import inspect
import itertools
import types
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from drygpu.placement import contents
from drygpu.placement.contents import Part, is_a

T = TypeVar("T")

_CONTAINERS = (MutableMapping, list, deque, set, frozenset, tuple, types.MappingProxyType, types.SimpleNamespace)
_LISTED = 5  # tensors that a warning names, to keep it short


class NotMovedWarning(UserWarning):
    """`place` found tensors that it could not move."""


def place(obj: T, device: torch.device | str | int, *, non_blocking: bool = False) -> T:
    """Put a tensor, a module, an optimizer or anything that holds them on `device`, and return it.

    Modules and optimizers are changed in place, with all that they hold. A batch comes back as a copy of the same
    type. A NotMovedWarning names the tensors that could not be moved.
    """
    if device is None:
        raise TypeError("place() needs a device, not None. `.to(None)` would silently move nothing.")
    if isinstance(device, bool) or not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"place() needs a device, such as 'cuda:0', not {device!r}.")
    mover = _Mover(obj, torch.device(device), non_blocking)
    result = mover.run()
    if left := mover.left_behind():
        listed = "; ".join(left[:_LISTED]) + (f"; and {len(left) - _LISTED} more" if len(left) > _LISTED else "")
        message = f"place() could not move these tensors to {mover.device}: {listed}. Move them yourself."
        warnings.warn(message, NotMovedWarning, stacklevel=2)
    return result


class _Mover:
    """One call of `place`. Objects are known by id, so that what was shared stays shared and cycles end."""

    def __init__(self, root: Any, device: torch.device, non_blocking: bool) -> None:
        self._root, self.device, self._non_blocking = root, device, non_blocking
        self._holders: dict[int, list[Part]] = defaultdict(list)
        self._batch = list(contents.walk([("obj", root)], self._parts_of_batch))
        owners = [(path, obj) for path, obj in self._batch if is_a(obj, (nn.Module, Optimizer))]
        # What a module or an optimizer holds is changed in place: others may refer to those lists and parameters.
        self._owned = {id(obj): (path, obj) for path, obj in contents.walk(owners, _parts_to_move)}
        tensors = [(path, obj) for path, obj in self._batch if _is_moved_whole(obj)]
        self._with_tensors = {id(obj) for _, obj in contents.walk(tensors, lambda _, obj: self._holders[id(obj)])}
        self._done: dict[int, Any] = {}  # what each object has become
        self._originals: list[Any] = []  # holding them keeps their ids from being used again

    def _parts_of_batch(self, path: str, obj: Any) -> list[Part]:
        found = [] if is_a(obj, (nn.Module, Optimizer)) or _moves_itself(obj) else _parts_to_move(path, obj)
        for _, part in found:
            self._holders[id(part)].append((path, obj))
        return found

    def run(self) -> Any:
        owned = [obj for _, obj in self._owned.values()]
        self._move_modules([obj for obj in owned if is_a(obj, nn.Module)])
        for obj in owned:
            if is_a(obj, Optimizer):
                self._move_state(obj)
            if is_a(obj, nn.Module) or _can_be_filled(obj):
                self._fill(obj, obj)
        return self._move(self._root)

    def left_behind(self) -> list[str]:
        """Where the result still has a tensor on another device, and what holds it."""
        found = []
        for path, original in {**{id(obj): (path, obj) for path, obj in self._batch}, **self._owned}.values():
            obj = self._done.get(id(original), original)
            if is_a(original, (torch.Tensor, PackedSequence)):
                continue
            if id(original) in self._owned:
                was_entered = is_a(obj, nn.Module) or _can_be_filled(obj) or _is_immutable(obj)
            else:
                was_entered = _can_be_copied(original) and not _moves_itself(original)
            for where, tensor in _tensors_in(_parts_out_of_reach(path, obj) if was_entered else [(path, obj)]):
                found.append((where, type(obj).__name__, tensor))
        # An empty tensor tells which GPU a device without an index stands for.
        device = torch.empty(0, device=self.device).device if found else None
        left = {id(tensor): f"{where} (in a {holder})" for where, holder, tensor in found if tensor.device != device}
        return list(left.values())

    def _move(self, obj: Any) -> Any:
        if type(obj) in contents.SCALARS:
            return obj
        if id(obj) in self._done:
            return self._done[id(obj)]
        is_owned = id(obj) in self._owned
        if is_a(obj, torch.Tensor):
            return self._remember(obj, self._move_tensor(obj, is_owned))
        if is_a(obj, PackedSequence):  # whose batch_sizes must stay on the CPU
            return self._remember(obj, obj.to(self.device, non_blocking=self._non_blocking))
        if _is_immutable(obj):
            return self._rebuild(obj, is_owned)
        if is_owned or is_a(obj, (nn.Module, Optimizer)):
            return obj
        if _moves_itself(obj):
            moved = obj.to(self.device)
            return self._remember(obj, obj if moved is None else moved)
        if _can_be_copied(obj) and (_is_container(obj) or id(obj) in self._with_tensors):
            return self._copy(obj)
        return obj

    def _remember(self, original: Any, moved: Any) -> Any:
        self._originals.append(original)
        return self._done.setdefault(id(original), moved)

    def _move_tensor(self, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        if in_place and tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            # `.to()` would give a copy that no optimizer knows. Moving it as a module's parameter keeps it a leaf.
            holder = nn.ParameterList([tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)])
            moved = holder.to(self.device, non_blocking=self._non_blocking)[0]
            if isinstance(tensor, nn.Parameter) or moved.is_meta:
                return moved
            gradient, tensor.grad, tensor.data = tensor.grad, None, moved.data
            tensor.grad = None if gradient is None else gradient.to(self.device)
            return tensor
        return tensor.to(self.device, non_blocking=self._non_blocking)

    def _move_modules(self, modules: list[nn.Module]) -> None:
        before = [(module, name, tensor) for module in modules for name, tensor in contents.own_tensors(module)]
        children = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in children:
                module.to(self.device, non_blocking=self._non_blocking)
        for module, name, tensor in before:  # `.to()` makes a copy for each name of a buffer
            moved = getattr(module, name, None)
            if moved is not None and (first := self._remember(tensor, moved)) is not moved:
                setattr(module, name, first)

    def _move_state(self, optimizer: Optimizer) -> None:
        is_held = not any(obj is optimizer for _, obj in self._batch)
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                if is_held and id(parameter) not in self._done and id(parameter) not in self._owned:
                    continue  # a module may hold the optimizer of another model, which stays where it is
                state = optimizer.state.get(parameter, {})
                # Otherwise PyTorch keeps the step count on the CPU, to avoid a sync.
                names = [name for name in state if name != "step" or counts_on_device]
                state.update({name: self._move(state[name]) for name in names})
            if group.get("capturable") and is_a(group.get("lr"), torch.Tensor) and not is_held:
                group["lr"] = self._move(group["lr"])

    def _copy(self, obj: Any) -> Any:
        base = contents.storage(obj)
        result = self._remember(obj, base.__new__(type(obj)))
        if base is deque:
            deque.__init__(result, (), obj.maxlen)
        if base is types.SimpleNamespace:  # whose `__dict__` cannot be replaced
            self._remember(vars(obj), vars(result))
            self._fill(vars(obj), vars(result))
            return result
        self._fill(obj, result)
        if is_a(obj, Mapping) and hasattr(type(obj), "device") and _has_to_method(obj):
            moved = result.to(self.device)  # a TensorDict also keeps a record of its device
            self._done[id(obj)] = result if moved is None else moved
        return self._done[id(obj)]

    def _rebuild(self, obj: Any, is_owned: bool) -> Any:
        base, cls = contents.storage(obj), type(obj)
        old = [item for _, item in contents.items(obj)]
        new = [self._move(item) for item in old]
        if id(obj) in self._done:  # it holds itself, and was rebuilt on the way
            return self._done[id(obj)]
        if all(a is b for a, b in zip(new, old, strict=True)) and (is_owned or id(obj) not in self._with_tensors):
            result = obj
        elif base is types.MappingProxyType:
            result = cls(*new)
        else:
            result = cls(new) if hasattr(cls, "n_fields") else base.__new__(cls, new)
        self._remember(obj, result)
        if is_owned or result is not obj:
            self._fill_attributes(obj, result)
        return result

    def _fill(self, source: Any, target: Any) -> None:
        """Give `target` the contents of `source`, moved. They may be the same object."""
        self._fill_attributes(source, target)
        old = contents.items(source)
        new = [(key, self._move(value)) for key, value in old]
        if target is not source or any(a is not b for (_, a), (_, b) in zip(new, old, strict=True)):
            contents.set_items(target, new)

    def _fill_attributes(self, source: Any, target: Any) -> None:
        for name, value in contents.attributes(source).items():
            if (moved := self._move(value)) is not value or target is not source:
                contents.set_attribute(target, name, moved)


def _is_container(obj: Any) -> bool:
    return is_a(obj, _CONTAINERS) or dataclasses.is_dataclass(type(obj))


def _is_immutable(obj: Any) -> bool:
    return contents.storage(obj) in contents.IMMUTABLE


def _can_be_filled(obj: Any) -> bool:
    return contents.storage(obj) is not None and not _is_immutable(obj)


def _can_be_copied(obj: Any) -> bool:
    """A copy of an object with `__del__` would release what the original still uses."""
    return contents.storage(obj) is not None and not hasattr(type(obj), "__del__")


def _has_to_method(obj: Any) -> bool:
    return callable(getattr(type(obj), "to", None))


def _moves_itself(obj: Any) -> bool:
    """Whether it has a `.to()` of its own and is no plain container, like a library's batch object."""
    return _has_to_method(obj) and not _is_container(obj)


def _is_moved_whole(obj: Any) -> bool:
    if is_a(obj, (torch.Tensor, PackedSequence)):
        return True
    return _moves_itself(obj) and not is_a(obj, (nn.Module, Optimizer)) and any(_tensors_in([("", obj)]))


def _parts_to_move(path: str, obj: Any) -> list[Part]:
    if is_a(obj, (torch.Tensor, PackedSequence)):
        return []
    found = contents.parts(path, obj)
    if is_a(obj, Optimizer):
        values = [value for state in obj.state.values() if isinstance(state, Mapping) for value in state.values()]
        found += [(f"{path}.state", value) for value in values]
    return found


def _parts_out_of_reach(path: str, obj: Any) -> list[Part]:
    """What `obj` holds or hands out in places that `place` does not write to."""
    if is_a(obj, nn.Module):  # whose own `.to()` decides about these
        return [(f"{path}.{name}", tensor) for name, tensor in contents.own_tensors(obj)]
    base = contents.storage(obj)
    if base in contents.DICTS:  # a new key would not be found by those who hold the old one
        return [(f"a key of {path}", key) for key in base.keys(obj) if type(key) not in contents.SCALARS]
    if base is object and is_a(obj, (Mapping, Sequence)):  # which may make its tensors on demand
        with contextlib.suppress(Exception):  # an entry that cannot be read gives out no tensor
            given = obj.values() if is_a(obj, Mapping) else itertools.islice(obj, 1)
            return [(f"an entry of {path}", value) for value in given if is_a(value, torch.Tensor)]
    return []


def _tensors_in(roots: list[Part]) -> Iterator[Part]:
    return ((path, obj) for path, obj in contents.walk(roots, _everything_in) if is_a(obj, torch.Tensor))


def _everything_in(path: str, obj: Any) -> list[Part]:
    if is_a(obj, (torch.Tensor, Optimizer)) or contents.is_machinery(type(obj)):
        return []
    if is_a(obj, PackedSequence):
        return [(f"{path}.data", obj.data)]
    if is_a(obj, nn.Module) or contents.storage(obj) is not None:
        return contents.parts(path, obj) + _parts_out_of_reach(path, obj)
    if is_a(obj, types.FunctionType):  # without its globals
        held = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__]
    elif is_a(obj, types.GeneratorType):
        held = list(inspect.getgeneratorlocals(obj).values())
    elif type(obj).__module__ == "numpy" and hasattr(obj, "dtype") and obj.dtype.hasobject:
        held = [obj.tolist()]
    else:
        held = gc.get_referents(obj)
    return [(path, value) for value in held if type(value) not in contents.SCALARS]
