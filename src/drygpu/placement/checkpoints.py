"""Loading weights, whichever wrappers and devices they were saved with."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import IO, Any, TypeVar

import torch
from torch import nn

from drygpu.placement.backup import restored_on_error
from drygpu.placement.choosing import candidates
from drygpu.placement.names import renamed
from drygpu.placement.wrappers import unwrap, wrapped_child

M = TypeVar("M", bound=nn.Module)

_MISSING, _UNEXPECTED, _MISSHAPEN = "missing from the checkpoint", "not in the model", "of another shape"
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_LISTED = 3  # names of each fault in a message, since a wrong checkpoint can differ in every key


class CheckpointMismatch(RuntimeError):
    """The weights do not fit the model, which has been left as it was."""


def load_state(model: M, checkpoint: str | os.PathLike[str] | IO[bytes] | Mapping[str, Any]) -> M:
    """Load weights into `model` as `load_state_dict` does, and return it. Either side may be wrapped or compiled.

    `checkpoint` is a path, an open file or a dict: a state dict, or a training checkpoint that holds one. Files are
    read with `weights_only=True`. If the weights do not fit, CheckpointMismatch is raised and the model is as it was.
    """
    core = unwrap(model)
    if isinstance(checkpoint, (str, os.PathLike)) or hasattr(checkpoint, "read"):
        checkpoint = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if not isinstance(checkpoint, Mapping):
        raise TypeError(f"load_state() needs a path or a state dict, not {type(checkpoint).__name__}.")
    target = _module_to_load(model, checkpoint)
    wanted = target.state_dict()
    found = candidates(checkpoint, wanted, core)
    if len(found) > 1:
        paths = [path or "the top level" for path, _ in found]
        raise CheckpointMismatch(
            f"The checkpoint holds several sets of weights: {_first_few(paths)}. Pass one, as checkpoint[name]."
        )
    [(_, saved)] = found
    state = renamed(saved if isinstance(saved, Mapping) else checkpoint, wanted, target)
    try:
        _load(target, state, wanted)
    except (CheckpointMismatch, KeyError) as error:
        # The model's own code may expect the very prefix or outer dict that was taken off.
        lacks_keys = isinstance(error, KeyError) or _MISSING in str(error)
        if not lacks_keys or list(state) == list(checkpoint) or _loads_plainly(target):
            raise
        try:
            _load(target, checkpoint, wanted)
        except (CheckpointMismatch, KeyError):
            raise error from error.__cause__
    return model


def _module_to_load(model: nn.Module, checkpoint: Mapping[str, Any]) -> nn.Module:
    """The model inside its wrappers, or the outermost wrapper that takes part in loading."""
    # FSDP holds only shards, and has to gather and scatter the weights itself.
    if any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules()):
        return model
    while (name := wrapped_child(model)) is not None and not _has_load_hooks(model):
        keys = model.state_dict().keys()
        adds_something = _overrides_loading(model) or any(not key.startswith(f"{name}.") for key in keys)
        if adds_something and keys == checkpoint.keys():
            break
        model = getattr(model, name)
    return model


def _has_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def _overrides_loading(module: nn.Module) -> bool:
    homes = (getattr(getattr(module, name), "__module__", None) or "" for name in _LOADING_METHODS)
    return not all(home.startswith("torch.nn.modules.") for home in homes)


def _loads_plainly(model: nn.Module) -> bool:
    return not any(_has_load_hooks(module) or _overrides_loading(module) for module in model.modules())


def _load(model: nn.Module, state: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Only `load_state_dict` can tell whether weights fit, because hooks may rename and reshape them."""
    faults = {
        _MISSING: [key for key in wanted if key not in state],
        _UNEXPECTED: [key for key in state if key not in wanted],
        _MISSHAPEN: [
            f"{key} ({fault})" for key in wanted if key in state and (fault := _misfit(state[key], wanted[key]))
        ],
    }
    # A backup costs a copy of the model on the host, so it is skipped where the load cannot fail halfway.
    cannot_fail = (
        not any(faults.values())
        and _loads_plainly(model)
        and all(map(_is_ordinary, [*state.values(), *wanted.values()]))
    )
    had_no_values = any(map(_is_meta, wanted.values()))
    try:
        with contextlib.nullcontext() if cannot_fail else restored_on_error(model):
            result = model.load_state_dict(state)
            if wanted and set(getattr(result, "missing_keys", ())).issuperset(wanted):
                raise _mismatch(model, faults)  # an override that is not strict found nothing to load
            if had_no_values and any(map(_is_meta, model.state_dict().values())):
                raise _mismatch(model, faults)  # PyTorch only warns that it has copied nothing
    except CheckpointMismatch:
        raise
    except Exception as error:
        heading, *lines = str(error).split("\n\t")
        if heading.startswith("Error(s) in loading state_dict") and not cannot_fail:
            raise _mismatch(model, _faults_named_in(lines)) from None
        if any(faults.values()):
            raise _mismatch(model, {**faults, "raised while loading": [repr(error)]}) from error
        raise


def _is_ordinary(value: Any) -> bool:
    """Whether a copy between two such tensors of one shape always succeeds."""
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_inference() or 0 in value.stride())


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _misfit(saved: Any, wanted: Any) -> str | None:
    if not isinstance(wanted, torch.Tensor):
        return None  # extra state, which the module reads itself
    if not isinstance(saved, torch.Tensor):
        return f"{type(saved).__name__} instead of a tensor"
    if saved.is_meta or wanted.is_meta:
        return f"the {'checkpoint' if saved.is_meta else 'model'}'s is on the meta device, which holds no values"
    if not any(map(nn.parameter.is_lazy, (saved, wanted))) and saved.shape != wanted.shape:
        return f"{list(saved.shape)} in the checkpoint, {list(wanted.shape)} in the model"
    return None


def _faults_named_in(lines: list[str]) -> dict[str, list[str]]:
    """PyTorch's complaints in short. They leave out the differences that the model's hooks have dealt with."""
    faults: dict[str, list[str]] = {_MISSING: [], _UNEXPECTED: [], _MISSHAPEN: [], "refused": []}
    for line in lines:
        if line.startswith(("Missing key(s)", "Unexpected key(s)")):
            faults[_MISSING if line.startswith("Missing") else _UNEXPECTED] += re.findall(r'"(.*?)"', line)
        elif match := re.match(r"size mismatch for (.*?): .*?(\[.*?\]).*?(\[.*?\])", line):
            faults[_MISSHAPEN].append("{} ({} in the checkpoint, {} in the model)".format(*match.groups()))
        else:
            faults["refused"].append(line)
    return faults


def _mismatch(model: nn.Module, faults: Mapping[str, list[str]]) -> CheckpointMismatch:
    lines = "".join(f"\n  {len(keys)} {fault}: {_first_few(keys)}" for fault, keys in faults.items() if keys)
    name = type(unwrap(model)).__name__
    return CheckpointMismatch(f"The checkpoint does not fit {name}, so nothing was loaded.{lines}")


def _first_few(names: list[Any]) -> str:
    return ", ".join(map(str, names[:_LISTED])) + (", ..." if len(names) > _LISTED else "")
