"""Kernels from the Hugging Face Hub are GPU binaries. Where a model has plain PyTorch for the same job, that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from drygpu.machine import patch, unsupported
from drygpu.protocol import records

_NOTE = "Kernels from the Hugging Face Hub were not loaded: the model's own PyTorch code ran in their place."
_FIX = 'Use the plain PyTorch path for this run, such as attn_implementation="sdpa".'


def _keep_layers(model: Any, *args: Any, **options: Any) -> Any:
    if any(hasattr(type(layer), "kernel_layer_name") for layer in model.modules()):
        records.write_note(_NOTE)
    return model


def _only_for_cpu(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_or_refuse(repo_id: str, *args: Any, **options: Any) -> Any:
        if options.get("backend") != "cpu":
            unsupported.refuse(f"the Hub kernel {repo_id}", _FIX)
        return load(repo_id, *args, **options)

    return load_or_refuse


def _patch_kernels(module: Any) -> None:
    if not (hasattr(module, "kernelize") and hasattr(module, "LayerRepository")):
        return  # a program's own module of that name
    patch.replace(module, kernelize=_keep_layers)
    if hasattr(module, "has_kernel"):
        patch.replace(module, has_kernel=lambda *args, **options: False)
    for name in ("get_kernel", "get_locked_kernel", "load_kernel"):
        if hasattr(module, name):
            patch.wrap(module, name, _only_for_cpu)


def _patch_transformers(module: Any) -> None:
    """Some models fetch a kernel by themselves, and fall back on their own PyTorch code if they get none."""
    if hasattr(module, "lazy_load_kernel"):
        patch.replace(module, lazy_load_kernel=lambda *args, **options: records.write_note(_NOTE))


def install() -> None:
    patch.when_imported("kernels", _patch_kernels)
    patch.when_imported("transformers.integrations.hub_kernels", _patch_transformers)
