"""Which attention kernel CUDA picks. The choice decides dtypes, memory use and whether a second derivative exists."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch
from torch import Tensor

from drygpu.machine.rules.call import Refusal, refusal
from drygpu.machine.rules.dtypes import REDUCED

MATH, FLASH, EFFICIENT, CUDNN = range(4)
GRID_SIDE = 65535  # the most blocks in a grid's second and third dimensions

_DEFAULT_ORDER = torch._C._get_sdp_priority_order()


def alignment(query: Tensor) -> int:
    """The elements that the efficient kernel loads at once. Tensor cores load 16 bytes, and take float32 from 8.0."""
    on_tensor_cores = query.element_size() == 2 or torch.cuda.get_device_capability() >= (8, 0)
    return 16 // query.element_size() if on_tensor_cores else 1


def _is_hopper_or_blackwell() -> bool:
    """The data-centre models, for which cuDNN has its fastest kernels."""
    return torch.cuda.get_device_capability()[0] in (9, 10)


def _order() -> list[int]:
    order = torch._C._get_sdp_priority_order()
    if order == _DEFAULT_ORDER and _is_hopper_or_blackwell() and os.getenv("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        return [CUDNN, FLASH, EFFICIENT, MATH]
    return [int(backend) for backend in order]


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    grouped: bool

    @property
    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def _is_fusable(self, *, same_heads: bool = True) -> bool:
        """`same_heads`: the kernel needs as many heads of values as of keys."""
        q, k, v = tensors = self._inputs
        if not all(each.is_cuda and not each.is_nested and each.dim() == 4 for each in tensors):
            return False
        if self.grouped:
            heads_fit = all(each.shape[1] and q.shape[1] % each.shape[1] == 0 for each in (k, v))
            heads_fit = heads_fit and (k.shape[1] == v.shape[1] or not same_heads)
        else:
            heads_fit = k.shape[1] == v.shape[1] and k.shape[1] in (1, q.shape[1])
        return (
            heads_fit
            and all((each.stride(-1) == 1 or each.shape[3] == 1) and each.shape[2] > 0 for each in tensors)
            and q.shape[0] == k.shape[0] == v.shape[0]
            and q.shape[3] == k.shape[3] > 0
        )

    def _suits_tensor_cores(self) -> bool:
        return self.query.dtype in REDUCED and torch.cuda.get_device_capability() >= (8, 0)

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self._inputs)

    def _mask_is_unstrided(self) -> bool:
        return self.mask is None or (self.mask.dim() > 0 and self.mask.stride(-1) == 1)

    def fits_flash(self) -> bool:
        if not (torch.backends.cuda.flash_sdp_enabled() and self._is_fusable() and self._suits_tensor_cores()):
            return False
        width, capability = self.query.shape[3], torch.cuda.get_device_capability()
        # These models have too little shared memory for the backward pass of the widest heads.
        cramped = (8, 6) <= capability <= (8, 9) or capability[0] == 12
        if cramped and self._trains() and width > 192 and (width <= 224 or self.dropout):
            return False
        is_square = self.query.shape[2] == self.key.shape[2]
        return self.mask is None and width == self.value.shape[3] <= 256 and (is_square or not self.causal)

    def fits_efficient(self) -> bool:
        if not (torch.backends.cuda.mem_efficient_sdp_enabled() and self._is_fusable()):
            return False
        if self.query.dtype not in (torch.float16, torch.float32) and not self._suits_tensor_cores():
            return False
        step, checks_offsets = alignment(self.query), torch.cuda.get_device_capability() >= (8, 0)
        return (
            all(each.shape[3] % step == 0 and each.stride(-1) == 1 for each in self._inputs)
            and not (checks_offsets and any(each.numel() and each.storage_offset() % step for each in self._inputs))
            and self._mask_is_unstrided()
        )

    def fits_cudnn(self) -> bool:
        strict = (
            torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        if strict or not torch.backends.cuda.cudnn_sdp_enabled() or not self._suits_tensor_cores():
            return False
        if self.mask is not None and self.query.dim() == 4:
            if self.mask.requires_grad or self.mask.dim() == 3:
                return False
            self.mask.size(-2)  # torch asks so too, and raises IndexError for a mask of one dimension
        if not self._is_fusable(same_heads=False):
            return False
        (batch, heads, queries, width), keys, value_width = self.query.shape, self.key.shape[2], self.value.shape[3]
        if max(width, value_width) > 128:
            trainable = (width, value_width) in ((192, 128), (256, 256))
            if not _is_hopper_or_blackwell() or max(width, value_width) > 256 or (self._trains() and not trainable):
                return False
        if queries == 1 and (self.dropout or torch.cuda.get_device_capability()[0] == 10):
            return False
        return (
            self._mask_is_unstrided()
            and width % 8 == value_width % 8 == 0
            and max(batch, heads) <= GRID_SIDE
            and keys > 1
            and float(self.dropout * 16).is_integer()  # cuDNN draws four random bits for each weight
        )

    def backend(self) -> int | Refusal:
        fits = {
            MATH: torch.backends.cuda.math_sdp_enabled,
            FLASH: self.fits_flash,
            EFFICIENT: self.fits_efficient,
            CUDNN: self.fits_cudnn,
        }
        usable = (backend for backend in _order() if backend in fits and fits[backend]())
        return next(usable, refusal("No available kernel. Aborting execution."))
