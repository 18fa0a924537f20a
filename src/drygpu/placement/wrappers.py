"""Taking the parallel and compiling wrappers off a model."""

from __future__ import annotations

import re

from torch import nn

# By name, so that nothing heavy or absent has to be imported: apex, DeepSpeed, Megatron, mmengine, fairscale.
_WRAPPER_NAMES = re.compile(r".*(DataParallel|DDP|FSDP)|DeepSpeedEngine|Float16Module")
_LOOKS_PARALLEL = re.compile(r"(?<!Tensor)(?<!Model)Parallel$")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP, apex-style wrappers, FSDP and `torch.compile`, however they are nested.

    A model that merely has a child named `module` is returned as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unwrap() needs an nn.Module, not {type(model).__name__}.")
    while (name := wrapped_child(model)) is not None:
        model = getattr(model, name)
    return model


def wrapped_child(model: nn.Module) -> str | None:
    """The name under which a wrapper holds its model, or None if `model` is no wrapper."""
    children = [name for name, _ in model.named_children()]
    classes = [cls.__name__ for cls in type(model).__mro__]
    if "OptimizedModule" in classes and "_orig_mod" in children:
        return "_orig_mod"
    if any(map(_WRAPPER_NAMES.fullmatch, classes)):
        return next((name for name in ("_fsdp_wrapped_module", "module") if name in children), None)
    # A home-made wrapper says what it is in its name, and holds nothing but the model.
    holds_more = children != ["module"] or any(True for _ in model.parameters(recurse=False))
    return "module" if not holds_more and any(map(_LOOKS_PARALLEL.search, classes)) else None
