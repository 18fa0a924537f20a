"""`--keep-going`: after a device error, record it, move the stray tensors and make the call again.

This works above autograd, as the user's own `.to()` would, so gradients find their way back to a stray parameter.
"""

from __future__ import annotations

import collections
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from drygpu import idioms
from drygpu.machine import core, patch
from drygpu.machine.observe import record_failure
from drygpu.machine.shortcuts import handlers
from drygpu.protocol import records
from drygpu.usercode import frames_from, is_user_file, user_stack

_NOTE = "--keep-going moved the stray tensors after each device error, and went on."
_NOT_REPEATABLE = ("backward", "grad")  # part of the gradients may have been added already
_OWN = os.path.dirname(os.path.dirname(__file__))
# Their handlers only hand an error to another thread or process.
_FORWARDERS = ("threading.py", "parallel_apply.py", "thread.py", "process.py", "pool.py", "spawn.py", "worker.py")
_ERRORS_FOR_ONE_TENSOR = 3  # one line may make the batches of training, validation and testing

_errors_by_origin: collections.Counter[object] = collections.Counter()


class _Repairing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*arguments, **(keywords or {}))
        return _call(function, *arguments, **(keywords or {}))


def install() -> None:
    for function in (_call, _Repairing.__torch_function__):
        patch.never_compile(function, or_its_calls=False)
    _Repairing().__enter__()
    patch.wrap(threading.Thread, "_bootstrap_inner", _with_repairs)
    for owner, name in ((torch, "set_rng_state"), (torch.cuda, "set_rng_state"), (torch.cuda.random, "set_rng_state")):
        patch.wrap(owner, name, lambda plain: functools.wraps(plain)(functools.partial(_call, plain)))
    patch.wrap(torch._C, "_group_tensors_by_device_and_dtype", _moving_optimizer_state)


def _with_repairs(run: Callable[[Any], None]) -> Callable[[Any], None]:
    def _bootstrap_inner(thread: Any) -> None:
        with _Repairing():
            run(thread)

    return _bootstrap_inner


def _call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (RuntimeError, TypeError) as error:
        name = getattr(function, "__name__", "")
        if name in _NOT_REPEATABLE or not _is_ours_to_repair(error):
            raise
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        for strays, device in _repairs(tensors, _written(name, arguments, keywords)):
            move = functools.partial(_moved, strays, device)
            try:
                result = function(
                    *tree_map_only(torch.Tensor, move, arguments), **tree_map_only(torch.Tensor, move, keywords)
                )
            except (RuntimeError, TypeError):
                continue
            _record(error, strays[0])
            return result
        raise


def _is_ours_to_repair(error: Exception) -> bool:
    """Not if the program, or a library on its behalf, is ready for it: then it is no bug."""
    if not re.search(idioms.REPAIRABLE_ERRORS, str(error)):
        return False
    in_library = True
    for frame in frames_from(sys._getframe()):
        file = frame.f_code.co_filename
        in_library = in_library and not is_user_file(file)
        counts = is_user_file(file) or (in_library and not file.startswith(_OWN) and not file.endswith(_FORWARDERS))
        if counts and handlers.catches(frame, type(error)):
            return False
    return True


def _written(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[torch.Tensor]:
    """What the call changes in place must stay where it is, or the change would go to a copy."""
    in_place = re.fullmatch(r".*[^_]_|__i(add|sub|mul|truediv|floordiv|and|or|xor|pow|mod)__|__setitem__", name)
    given = (arguments[:1] if in_place else (), keywords.get("out"))
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]


def _repairs(tensors: list[torch.Tensor], written: list[torch.Tensor]) -> Iterator[tuple[list[torch.Tensor], Any]]:
    """The tensors to move and where to, the likeliest first: all to one GPU, then one or all to the host."""
    free = [tensor for tensor in tensors if not any(tensor is each for each in written)]
    on_gpu, host = [tensor for tensor in free if tensor.is_cuda], torch.device("cpu")
    gpus = dict.fromkeys(tensor.device for tensor in sorted(on_gpu, key=_likely_in_place, reverse=True))
    for device in [written[0].device] if written else gpus:
        if strays := [tensor for tensor in free if tensor.device != device]:
            yield strays, device
    yield from (([tensor], host) for tensor in reversed(on_gpu[-4:]))
    if len(on_gpu) > 1:
        yield on_gpu, host


def _likely_in_place(tensor: torch.Tensor) -> tuple[bool, bool, int]:
    """Higher for a tensor that is likelier to be on its intended GPU. Moving that one would cause errors further on.

    GPU 0 is where tensors land by default, and a split model passes its values on to later GPUs and their weights.
    """
    index = tensor.device.index
    return 0 < index == torch.cuda.current_device(), isinstance(tensor, torch.nn.Parameter), index


def _moved(strays: list[torch.Tensor], device: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device) if any(tensor is stray for stray in strays) else tensor


def _record(error: Exception, stray: torch.Tensor) -> None:
    """Once for each place, and only at the first places that one stray tensor reaches: the rest follow from those."""
    origin, lines = core.origin(stray), tuple(user_stack())
    if records.is_new("repaired", origin, lines) and _errors_by_origin[origin or lines] < _ERRORS_FOR_ONE_TENSOR:
        _errors_by_origin[origin or lines] += 1
        with torch._C.DisableTorchFunction():
            record_failure(error, "repaired")
        records.write_note(_NOTE)


def _moving_optimizer_state(group: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer changes its state in place, so the state itself is moved to its parameter."""

    def _group_tensors_by_device_and_dtype(lists: Any, *rest: Any, **keywords: Any) -> Any:
        try:
            return group(lists, *rest, **keywords)
        except RuntimeError as error:
            pairs = [pair for tensors in lists[1:] for pair in zip(tensors, lists[0], strict=False)]
            strays = [
                (each, first)
                for each, first in pairs
                if each is not None and each.dim() and each.device != first.device
            ]
            if not strays or not _is_ours_to_repair(error):
                raise
            _record(error, strays[0][0])
            for stray, first in strays:
                stray.data = stray.data.to(first.device)
            return group(lists, *rest, **keywords)

    return _group_tensors_by_device_and_dtype
