"""Which attention kernel CUDA picks. The choice decides dtypes, memory use and whether a second derivative exists."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from drygpu.machine.rules.call import Refusal, refusal

MATH, FLASH, EFFICIENT, CUDNN = range(4)


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    grouped: bool

    def _is_fusable(self) -> bool:
        q, k, v = tensors = self[:3]
        return (
            all(
                t.is_cuda and not t.is_nested and t.dim() == 4 and t.stride(-1) == 1 and t.shape[2] > 0 for t in tensors
            )
            and q.shape[0] == k.shape[0] == v.shape[0]
            and k.shape[1] == v.shape[1]
            and (q.shape[1] == k.shape[1] or (self.grouped and q.shape[1] % k.shape[1] == 0))
            and q.shape[3] == k.shape[3] > 0
        )

    def _suits_tensor_cores(self) -> bool:
        return self.query.dtype in (torch.float16, torch.bfloat16) and torch.cuda.get_device_capability() >= (8, 0)

    def fits_flash(self) -> bool:
        return bool(
            torch.backends.cuda.flash_sdp_enabled()
            and self._is_fusable()
            and self._suits_tensor_cores()
            and self.mask is None
            and self.query.shape[3] == self.value.shape[3] <= 256
            and (not self.causal or self.query.shape[2] == self.key.shape[2])
        )

    def fits_efficient(self) -> bool:
        return bool(
            torch.backends.cuda.mem_efficient_sdp_enabled()
            and self._is_fusable()
            and (self.query.dtype in (torch.float16, torch.float32) or self._suits_tensor_cores())
            and all(t.shape[3] * t.element_size() % 16 == 0 for t in self[:3])
            and (self.mask is None or (self.mask.dim() > 0 and self.mask.stride(-1) == 1))
        )

    def fits_cudnn(self) -> bool:
        return bool(
            torch.backends.cuda.cudnn_sdp_enabled()
            and self._is_fusable()
            and self._suits_tensor_cores()
            and all(t.shape[3] % 8 == 0 and t.shape[3] <= 256 for t in self[:3])
            and (self.mask is None or not self.mask.requires_grad)
        )

    def backend(self) -> int | Refusal:
        fits = {
            MATH: torch.backends.cuda.math_sdp_enabled,
            FLASH: self.fits_flash,
            EFFICIENT: self.fits_efficient,
            CUDNN: self.fits_cudnn,
        }
        usable = (int(backend) for backend in torch._C._get_sdp_priority_order() if fits.get(int(backend), bool)())
        return next(usable, refusal("No available kernel. Aborting execution."))
