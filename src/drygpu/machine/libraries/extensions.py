"""Operators of other packages, such as torchvision's, whose CUDA kernels would reach for the driver."""

from __future__ import annotations

import functools
import importlib.machinery
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import core, patch, routing
from drygpu.machine.rules import judge
from drygpu.machine.rules.rule import EVERY_DTYPE, Rule

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_OURS = ("aten::", "c10d::", "_c10d_functional", "drygpu::")
_seen: set[str] = set()


def runs_on_cpu(op: str) -> bool:
    return has_kernel(op, "CPU") or has_kernel(op, "CompositeExplicitAutograd")


def _is_native(op: str, key: str) -> bool:
    """Whether it has a compiled kernel. One that is written in Python calls other operators, and needs no routing."""
    return has_kernel(op, key) and f"{op.replace('::', '/')}/{key}" not in torch.library._impls


def _route_new(at_start: bool = False) -> None:
    new = [op for op in torch._C._dispatch_get_all_op_names() if not op.startswith(_OURS) and op not in _seen]
    _seen.update(new)
    with_cuda = {op for op in new if _is_native(op, "CUDA")}
    # A CPU-only build of a package stands for its CUDA build, which has the same operators.
    cuda_builds = {op.partition("::")[0] for op in with_cuda}
    for op in new:
        namespace = op.partition("::")[0]
        built_in = at_start and namespace not in ("torchvision", "torchaudio")
        if op in with_cuda:
            routing.route(op, "", Rule(missing=not runs_on_cpu(op)))
        elif not built_in and namespace not in cuda_builds and _is_native(op, "CPU"):
            judge.cpu_only.add(op)
            routing.route(op, "", Rule(judged_dtypes=EVERY_DTYPE))


def _then_route(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_route(*args: Any, **kwargs: Any) -> Any:
        before = core.native.definitions()
        result = load(*args, **kwargs)
        if core.native.definitions() != before:
            _route_new()
        return result

    return load_and_route


def install() -> None:
    _route_new(at_start=True)
    patch.wrap(type(torch.ops), "load_library", _then_route)
    patch.wrap(importlib.machinery.ExtensionFileLoader, "create_module", _then_route)
