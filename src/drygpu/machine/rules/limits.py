"""Sizes and layouts that a CUDA kernel cannot take, though the CPU's can.

`python -m conformance limits attention` compares each threshold with torch's CUDA build.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NoReturn

import torch

from drygpu.machine import compat
from drygpu.machine.rules import attention
from drygpu.machine.rules.call import Call

_INT_MAX = (1 << 31) - 1  # also the most blocks in a grid's first dimension
_SHARED_MEMORY = 48 << 10  # bytes that a block gets on every GPU without asking for more
_WARP = 32


def _refuse(rule: str, message: str | Exception) -> NoReturn:
    error = message if isinstance(message, Exception) else RuntimeError(message)
    error.drygpu_rule = rule  # type: ignore[attr-defined]
    try:
        raise error
    finally:
        del error, message  # its traceback holds this frame, and that cycle would keep the program's tensors alive


def _refuse_launch() -> NoReturn:
    _refuse("grid-size", compat.cuda_error("invalid configuration argument"))


def _fit_grid(*sides: int) -> None:
    if max(sides) > attention.GRID_SIDE:
        _refuse_launch()


def _fit_32_bits(elements: int, message: str) -> None:
    if elements > _INT_MAX:
        _refuse("32-bit-index", message)


def _fractional_pool(call: Call) -> None:
    _fit_grid(1, *call["self"].shape[: -len(call["kernel_size"])])


def _average_pool(call: Call) -> None:
    image = call["self"]
    if image.numel() > _INT_MAX // 4:  # padding cannot make a result more than four times as large
        settings = (call[name] for name in ("kernel_size", "stride", "padding", "ceil_mode"))
        result = torch.ops.aten.avg_pool2d(torch.empty(image.shape, device="meta"), *settings)
        _fit_32_bits(result.numel(), "value cannot be converted to type int32_t without overflow")


def _distances(call: Call) -> None:
    """Each distance has a block of its own."""
    if call.family == "_pdist_forward":
        count = math.comb(call["self"].shape[0], 2)
    else:
        left, right = call["x1"].shape, call["x2"].shape
        count = max(math.prod(left[:-2]), math.prod(right[:-2])) * math.prod(left[-2:-1] + right[-2:-1])
    if count > _INT_MAX:
        _refuse_launch()


def _padding(call: Call) -> None:
    _fit_32_bits(call["self"].numel(), "input tensor must fit into 32-bit index math")
    if call["grad_output"] is not None:
        _fit_32_bits(call["grad_output"].numel(), "output gradient tensor must fit into 32-bit index math")


def _nearest_1d(call: Call) -> None:
    elements = math.prod(call["self"].shape[:2]) * math.prod(call["output_size"])
    _fit_32_bits(elements, "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true, but got false.")


def _nearest_backward(call: Call) -> None:
    gradient = call["grad_output"]
    if gradient.dim() == 3:
        kernel, shapes = "upsample_nearest1d_backward", {"input": call["input_size"]}
    elif gradient.shape[1] >= 4 and gradient.is_contiguous(memory_format=torch.channels_last):
        kernel, shapes = "upsample_nearest_nhwc", {"grad_input": call["input_size"], "grad_output": gradient.shape}
    else:
        return
    for name, shape in shapes.items():
        message = f"{kernel} only supports {name} tensors with less than INT_MAX elements, but got {list(shape)}"
        _fit_32_bits(math.prod(shape), message)


def _antialiased(call: Call) -> None:
    """A block is at least one warp, and keeps the filter's weights for each of its threads in shared memory."""
    image = call["self"]
    if image.dim() != 4 or len(call["output_size"]) != 2 or min(call["output_size"]) < 1:
        return  # the CPU's kernel refuses these in the same words
    if not image.shape[0]:
        _refuse_launch()
    taps, radius = [], 2 if "bicubic" in call.family else 1
    for size, new, factor in zip(
        image.shape[2:], call["output_size"], (call["scales_h"], call["scales_w"]), strict=True
    ):
        if call["align_corners"]:
            scale = (size - 1) / (new - 1) if new > 1 else 0
        else:
            scale = 1 / factor if factor else size / new
        taps.append(1 + 2 * math.ceil(radius * max(scale, 1)))
    needed = (taps[0] * (_WARP + 1) + taps[1] * _WARP) * image.element_size()
    if needed > _SHARED_MEMORY:
        _refuse(
            "shared-memory",
            "Provided interpolation parameters can not be handled with current algorithm implementation. Please "
            f"reduce the scale factor. Too much shared memory required: {needed} vs {_SHARED_MEMORY}",
        )


def _flash_attention(call: Call) -> None:
    query = call["query"]
    # With a single query, the heads that share a key are launched as one.
    _fit_grid(query.shape[0], (call["key"] if query.shape[2] == 1 else query).shape[1])


def _efficient_attention(call: Call) -> None:
    """torch runs a batch that is too large for the grid in pieces, unless it must draw a dropout mask."""
    query, bias = call["query"], call["attn_bias"]
    if query.shape[0] > attention.GRID_SIDE and call["dropout_p"]:
        message = (
            "Efficient attention cannot produce valid seed and offset outputs when the batch size exceeds (65535)."
        )
        _refuse("grid-size", message)
    step = attention.alignment(query)
    for tensor in (query, call["key"], call["value"]):
        strides = (tensor.stride(dim) for dim in (1, 2) if tensor.shape[dim] > 1)
        if any(place % step for place in (tensor.storage_offset(), *strides)):
            _refuse("attention-alignment", "cutlassF: no kernel found to launch!")
    if bias is not None and bias.dtype != query.dtype:
        _refuse("attention-mask", "invalid dtype for bias - should match query's dtype")
    if bias is not None and bias.shape[-1] > 1 and bias.stride(-1) != 1:
        _refuse("attention-mask", "(*bias): last dimension must be contiguous")
    _fit_grid(query.shape[1])


_PADDINGS = """reflection_pad1d reflection_pad2d reflection_pad3d reflection_pad3d_backward replication_pad2d
    replication_pad2d_backward replication_pad3d_backward""".split()
_NEAREST = ("upsample_nearest", "_upsample_nearest_exact")

# Python judges every call of these, so an operator whose limit lies beyond any plausible tensor is left out.
LIMITED: dict[str, Callable[[Call], None]] = {
    "fractional_max_pool2d": _fractional_pool,
    "fractional_max_pool3d": _fractional_pool,
    "avg_pool2d": _average_pool,
    "_pdist_forward": _distances,
    "_cdist_forward": _distances,
    **dict.fromkeys(_PADDINGS, _padding),
    **{f"{name}1d": _nearest_1d for name in _NEAREST},
    **{f"{name}{dimensions}d_backward": _nearest_backward for name in _NEAREST for dimensions in (1, 2)},
    "_upsample_bilinear2d_aa": _antialiased,
    "_upsample_bicubic2d_aa": _antialiased,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
}


def check(call: Call) -> None:
    """Raise CUDA's error. The core cannot throw it, because it carries the rule's name for the diagnosis."""
    if limit := LIMITED.get(call.family):
        limit(call)
