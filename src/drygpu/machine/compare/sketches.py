"""Shrinks a tensor to a few numbers that keep distances, and that add up over its shards.

The flattened tensor is cut into rows of `WIDTH`, which are summed with pseudo-random signs.
"""

from __future__ import annotations

import array
import math

import torch

from drygpu.protocol.training import WIDTH, Region, Sketch

_BLOCK = 128  # rows that are summed in float32. The blocks' sums are added in float64
_BLOCKS_AT_ONCE = 256  # bounds the copy that widens half precision
_signs = torch.ones(0, dtype=torch.float64, device="cpu")


def of(values: torch.Tensor, region: Region, shape: tuple[int, ...]) -> Sketch:
    """`values` are on the host, and fill `region` of a tensor of that shape."""
    if region.flat:
        start = region.offset[0]
    elif region.size[1:] == shape[1:]:
        start = region.offset[0] * math.prod(shape[1:]) if shape else 0
    else:
        start, whole = 0, values.new_zeros(shape)
        cut(whole, region).copy_(values)
        values = whole
    flat = (values.real + values.imag if values.is_complex() else values).reshape(-1)
    head = min(-start % WIDTH, len(flat))
    blocks = (len(flat) - head) // (_BLOCK * WIDTH)
    if not blocks:
        return array.array("d", _padded(flat, start).tolist())
    end = head + blocks * _BLOCK * WIDTH
    total = _padded(flat[:head], start) + _padded(flat[end:], start + end)
    body = flat[head:end].view(blocks, _BLOCK, WIDTH)
    signs = _signs_of((start + head) // WIDTH, blocks * _BLOCK).view(blocks, 1, _BLOCK)
    dtype = torch.float64 if flat.dtype == torch.float64 else torch.float32
    for some_signs, some in zip(signs.split(_BLOCKS_AT_ONCE), body.split(_BLOCKS_AT_ONCE), strict=True):
        total += torch.bmm(some_signs.to(dtype), some.to(dtype)).sum((0, 1), dtype=torch.float64)
    return array.array("d", total.tolist())


def cut(whole: torch.Tensor, region: Region) -> torch.Tensor:
    """The view of a contiguous tensor that a region names."""
    spans = tuple(slice(offset, offset + size) for offset, size in zip(region.offset, region.size, strict=True))
    return (whole.view(-1) if region.flat else whole)[spans]


def _padded(flat: torch.Tensor, start: int) -> torch.Tensor:
    front = start % WIDTH
    rows = torch.constant_pad_nd(flat.double(), (front, -(front + len(flat)) % WIDTH)).view(-1, WIDTH)
    return _signs_of(start // WIDTH, len(rows)) @ rows


def _signs_of(first: int, count: int) -> torch.Tensor:
    global _signs
    if len(_signs) < first + count:  # a longer draw from the same seed begins with the same numbers
        generator = torch.Generator("cpu").manual_seed(0)
        _signs = torch.empty(2 * (first + count), dtype=torch.float64, device="cpu").random_(2, generator=generator)
        _signs = _signs * 2 - 1
    return _signs[first : first + count]
