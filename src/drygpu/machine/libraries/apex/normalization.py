"""`apex.normalization`: layer norm and RMS norm, as modules, functions and autograd Functions over one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from drygpu.machine.libraries.apex import norm_kernels

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

Shape = Sequence[int]


class _Function(torch.autograd.Function):
    """In each `forward`, `options` are the normalized shape, eps and `memory_efficient`.

    FusedLayerNormAffineFunction spells them out, because megatron-core inspects its signature.
    """

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *norm_kernels.differentiate(ctx, grad), None, None, None


class FusedLayerNormAffineFunction(_Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return norm_kernels.normalize(ctx, input, [weight, bias], normalized_shape, eps, memory_efficient, centred=True)


class FusedLayerNormAffineMixedDtypesFunction(_Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
        return norm_kernels.normalize(ctx, input, [weight, bias], *options, centred=True, mixed=True)


class FusedLayerNormFunction(_Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *options: Any) -> Tensor:
        return norm_kernels.normalize(ctx, input, [], *options, centred=True)


class FusedRMSNormAffineFunction(_Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, *options: Any) -> Tensor:
        return norm_kernels.normalize(ctx, input, [weight], *options, centred=False)


class FusedRMSNormAffineMixedDtypesFunction(_Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, *options: Any) -> Tensor:
        return norm_kernels.normalize(ctx, input, [weight], *options, centred=False, mixed=True)


class FusedRMSNormFunction(_Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *options: Any) -> Tensor:
        return norm_kernels.normalize(ctx, input, [], *options, centred=False)


def _apply(function: type[_Function], tensors: list[Tensor], *options: Any) -> Tensor:
    """Under autocast, apex's norms work in the narrow dtype, where torch's own go to float32."""
    if torch.is_autocast_enabled("cuda"):
        tensors = [each.to(torch.get_autocast_dtype("cuda")) if each.is_cuda else each for each in tensors]
    return function.apply(*tensors, *options)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _apply(FusedLayerNormAffineFunction, [input, weight, bias], normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    tensors = [input, weight, bias]
    return _apply(FusedLayerNormAffineMixedDtypesFunction, tensors, normalized_shape, eps, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _apply(FusedLayerNormFunction, [input], normalized_shape, eps, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _apply(FusedRMSNormAffineFunction, [input, weight], normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _apply(FusedRMSNormAffineMixedDtypesFunction, [input, weight], normalized_shape, eps, memory_efficient)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _apply(FusedRMSNormFunction, [input], normalized_shape, eps, memory_efficient)


class _Norm(nn.Module):
    _weight_names: tuple[str, ...]
    _with_weights: type[_Function]
    _without_weights: type[_Function]

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.empty(normalized_shape, device="meta").shape
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._weight_names:
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._weight_names if self.elementwise_affine else ():
            nn.init.constant_(getattr(self, name), float(name == "weight"))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def forward(self, input: Tensor) -> Tensor:
        weights = [getattr(self, name) for name in self._weight_names] if self.elementwise_affine else []
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or not input.is_cuda:
            plain = functional.layer_norm if "bias" in self._weight_names else functional.rms_norm
            return plain(input, self.normalized_shape, *weights, eps=self.eps)
        function = self._with_weights if weights else self._without_weights
        return _apply(function, [input, *weights], self.normalized_shape, self.eps, self.memory_efficient)


class _Mixed(_Norm):
    """The weight may have another dtype than the input, and the result has the weight's."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        if not kwargs.get("elementwise_affine", True):
            raise RuntimeError(f"{type(self).__name__} does not support `elementwise_affine = False`")
        super().__init__(normalized_shape, eps, True, memory_efficient)


class FusedLayerNorm(_Norm):
    _weight_names = ("weight", "bias")
    _with_weights: type[_Function] = FusedLayerNormAffineFunction
    _without_weights = FusedLayerNormFunction


class FusedRMSNorm(_Norm):
    _weight_names = ("weight",)
    _with_weights: type[_Function] = FusedRMSNormAffineFunction
    _without_weights = FusedRMSNormFunction


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    _with_weights = FusedLayerNormAffineMixedDtypesFunction


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    _with_weights = FusedRMSNormAffineMixedDtypesFunction
