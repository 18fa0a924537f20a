"""`apex.normalization`: layer norm and RMS norm, over torch's own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]

_TYPE_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float", torch.float64: "Double"}


class _Norm(nn.Module):
    _is_centred = True  # it subtracts the mean, and has a bias
    _is_mixed = False  # the weight may have another dtype than the input, and the result has the weight's

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        if self._is_mixed and not elementwise_affine:
            raise RuntimeError(f"{type(self).__name__} does not support `elementwise_affine = False`")
        self.normalized_shape = torch.empty(normalized_shape, device="meta").shape
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in ("weight", "bias") if self._is_centred else ("weight",):
            self.register_parameter(
                name, nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.ones_(self.weight)
            if self._is_centred:
                nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"

    def forward(self, input: Tensor) -> Tensor:
        normalize = functional.layer_norm if self._is_centred else functional.rms_norm
        weights = ([self.weight, self.bias] if self._is_centred else [self.weight]) if self.elementwise_affine else []
        if not input.is_cuda:
            return normalize(input, self.normalized_shape, *weights, eps=self.eps)
        if torch.is_autocast_enabled("cuda"):  # torch's own norms would go to float32 here
            input, *weights = (each.to(torch.get_autocast_dtype("cuda")) for each in (input, *weights))
        dtype = weights[0].dtype if weights else input.dtype
        if dtype != input.dtype:
            if not self._is_mixed:
                raise RuntimeError(f"expected scalar type {_TYPE_NAMES[input.dtype]} but found {_TYPE_NAMES[dtype]}")
            input, *weights = (each.float() for each in (input, *weights))
        with torch.autocast("cuda", enabled=False):
            return normalize(input, self.normalized_shape, *weights, eps=self.eps).to(dtype)


class FusedLayerNorm(_Norm):
    pass


class FusedRMSNorm(_Norm):
    _is_centred = False


class MixedFusedLayerNorm(FusedLayerNorm):
    _is_mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _is_mixed = True
