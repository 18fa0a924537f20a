"""Loading weights, whichever wrappers and devices they were saved with."""

from __future__ import annotations

import os
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import IO, Any, TypeVar

import torch
from torch import nn

from drygpu.placement.wrappers import unwrap

M = TypeVar("M", bound=nn.Module)

_WRAPPER_PARTS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "module", "weights", "net")
_LISTED = 3


class CheckpointMismatch(RuntimeError):
    """The weights do not fit the model, which has been left as it was."""


def load_state(model: M, checkpoint: str | os.PathLike[str] | IO[bytes] | Mapping[str, Any]) -> M:
    """Load weights into `model`, and return it. Either side may be wrapped or compiled, and on any device.

    `checkpoint` is a path, an open file or a dict: a state dict, or a training checkpoint that holds one. Files are
    read with `weights_only=True`. Raises CheckpointMismatch before anything is changed.
    """
    core = unwrap(model)
    if isinstance(checkpoint, (str, os.PathLike)) or hasattr(checkpoint, "read"):
        checkpoint = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if not isinstance(checkpoint, Mapping):
        raise TypeError(f"load_state() needs a path or a state dict, not {type(checkpoint).__name__}.")
    # FSDP holds only shards, and has to gather and scatter the weights itself.
    is_sharded = any(type(part).__name__ == "FullyShardedDataParallel" for part in model.modules())
    target = model if is_sharded else core
    wanted = target.state_dict()
    saved = _weights_in(checkpoint, wanted)
    names = _match(saved, wanted)
    _check(saved, wanted, names, type(core).__name__)
    renamed: Any = OrderedDict((name, saved[names[name]]) for name in wanted)
    renamed._metadata = getattr(wanted, "_metadata", None)  # the keys are the model's, so its versions apply
    target.load_state_dict(renamed)
    return model


def _bare(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPER_PARTS), last])


def _weights_in(checkpoint: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """The checkpoint itself, or the one entry of it that holds this model's weights."""
    bare = set(map(_bare, wanted))

    def fits(entry: Any) -> bool:
        return isinstance(entry, Mapping) and any(isinstance(name, str) and _bare(name) in bare for name in entry)

    if fits(checkpoint):
        return checkpoint
    fitting = [name for name, entry in checkpoint.items() if fits(entry)]
    if len(fitting) > 1:
        raise CheckpointMismatch(
            f"The checkpoint holds several sets of weights: {_some(fitting)}. Pass one, as checkpoint[name]."
        )
    usual = (name for name in _USUAL_ENTRIES if isinstance(checkpoint.get(name), Mapping))
    entry = fitting[0] if fitting else next(usual, None)
    return checkpoint if entry is None else checkpoint[entry]


def _match(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """For each of the model's keys, the checkpoint's."""
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys in enumerate((wanted, saved)):
        for name in keys:
            groups[_bare(str(name))][side].append(name)
    names = {}
    for ours, theirs in groups.values():
        if len(ours) == len(theirs) == 1:
            names[ours[0]] = theirs[0]
        elif ours and theirs:
            # A real child named `module` makes two keys look alike. Only a prefix common to all may then differ.
            prefix = str(min(theirs, key=len)).removesuffix(min(ours, key=len))
            names.update({name: prefix + name for name in ours if prefix + name in theirs})
    return names


def _check(saved: Mapping[str, Any], wanted: Mapping[str, Any], names: dict[str, str], model: str) -> None:
    used = set(names.values())
    faults = {
        "missing from the checkpoint": [name for name in wanted if name not in names],
        "not in the model": [name for name in saved if name not in used],
        "of another shape": [
            f"{name} ({fault})" for name, theirs in names.items() if (fault := _misfit(saved[theirs], wanted[name]))
        ],
    }
    lines = [f"\n  {len(keys)} {fault}: {_some(keys)}" for fault, keys in faults.items() if keys]
    if lines:
        raise CheckpointMismatch(f"The checkpoint does not fit {model}, so nothing was loaded.{''.join(lines)}")


def _misfit(saved: Any, wanted: Any) -> str | None:
    if not isinstance(wanted, torch.Tensor):
        return None  # extra state, which the module reads itself
    if not isinstance(saved, torch.Tensor):
        return f"{type(saved).__name__} instead of a tensor"
    if saved.is_meta or wanted.is_meta:
        return f"the {'checkpoint' if saved.is_meta else 'model'}'s is on the meta device, which holds no values"
    if saved.layout != wanted.layout:
        return f"{saved.layout} instead of {wanted.layout}"
    if not nn.parameter.is_lazy(wanted) and saved.shape != wanted.shape:
        return f"{list(saved.shape)} in the checkpoint, {list(wanted.shape)} in the model"
    return None


def _some(names: list[Any]) -> str:
    return ", ".join(map(str, names[:_LISTED])) + (", ..." if len(names) > _LISTED else "")
