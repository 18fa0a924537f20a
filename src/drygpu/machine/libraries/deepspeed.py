"""DeepSpeed compiles its operators when they are first used. Its fused optimizers have stand-ins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import patch, unsupported
from drygpu.protocol import records


class _Operator:
    """What a builder's `load` returns. Each method has the name and arguments of the compiled module's function."""

    def __init__(self, name: str) -> None:
        from drygpu.machine.libraries import fused_steps  # imported late, because that defines an operator

        self._name, self._steps = name, fused_steps

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)
        return unsupported.refusing(f"{function} of DeepSpeed's operator {self._name}")


class _GpuOptimizers(_Operator):
    def _each(self, rule: str, chunk_size: int, overflow: Tensor, lists: list[list[Tensor]], *numbers: float) -> None:
        for tensors in zip(*lists, strict=True):
            self._steps.step(rule, tensors, *numbers)

    multi_tensor_adam = functools.partialmethod(_each, "adam")
    multi_tensor_lion = functools.partialmethod(_each, "lion")

    def lamb(self, p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, grad: Tensor, *numbers: float) -> Tensor:
        self._steps.step("clamped_lamb", [grad, p, m, v], *numbers, scalar=(ratio := p.new_empty(1)))
        if p_copy.numel():
            p_copy.data.copy_(p)
        return ratio


class _CpuAdam(_Operator):
    """The Adam of ZeRO-Offload. The compiled one takes a minute to build, and would write into hollow tensors."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._is_decoupled: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *options: Any) -> None:
        _lr, _beta1, _beta2, _eps, _decay, self._is_decoupled[optimizer], *_ = options

    def destroy_adam(self, optimizer: int) -> None:
        self._is_decoupled.pop(optimizer, None)

    def adam_update(self, optimizer: int, step: int, *arguments: Any) -> None:
        lr, beta1, beta2, eps, decay, is_corrected, p, grad, m, v = arguments
        numbers = lr, beta1, beta2, eps, step, self._is_decoupled[optimizer], is_corrected, decay
        self._steps.unchecked_step("adam", grad, [p, m, v], numbers)

    def adam_update_scaled(self, *arguments: Any) -> None:
        *others, grad, m, v, scale = arguments
        self.adam_update(*others, grad.float() * scale, m, v)

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return False  # as on a processor without AVX-512


_STAND_INS = {"cpu_adam": _CpuAdam, **dict.fromkeys(("fused_adam", "fused_lamb", "fused_lion"), _GpuOptimizers)}


def _without_compiler(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_or_stand_in(builder: Any, *args: Any, **options: Any) -> Any:
        if stand_in := _STAND_INS.get(builder.name):
            records.write_note(f"DeepSpeed's {builder.name} was drygpu's stand-in, which computes in plain PyTorch.")
            return stand_in(builder.name)
        if any(source.endswith(".cu") for source in builder.sources()):
            unsupported.refuse(f"DeepSpeed's CUDA operator {builder.name}")
        return load(builder, *args, **options)

    return load_or_stand_in


def _toolkit_version(*name: str) -> tuple[int, ...]:
    """Report the toolkit that fits torch. Many releases of DeepSpeed ask nvcc on import, and fail without it."""
    return tuple(map(int, torch.version.cuda.split(".")[:2]))


def _patch_builders(module: Any) -> None:
    patch.wrap(module.OpBuilder, "load", _without_compiler)
    if torch.version.cuda and hasattr(module, "installed_cuda_version"):
        patch.replace(module, installed_cuda_version=_toolkit_version)


def install() -> None:
    patch.when_imported("deepspeed.ops.op_builder.builder", _patch_builders)
