"""Memory that a CUDA kernel takes while it runs, besides its results. It counts towards the peak and can run out.

Each size was compared with the allocator of torch's CUDA build. What is small beside the arguments is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import core
from drygpu.machine.rules.call import Call, family
from drygpu.machine.rules.dtypes import REDUCED
from drygpu.protocol import records

Sizes = Sequence[int]  # in bytes

_FLOAT, _INDEX = 4, 8
_SORTED_IN_PLACE = 4096  # torch's CUDA kernel sorts a row of up to this length without further memory
_FEW_INDICES = 3072  # up to this many, torch's CUDA backward of an embedding needs no partial sums


def rounded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _copies(*tensors: Tensor | None) -> list[int]:
    return [tensor.nbytes for tensor in tensors if tensor is not None and not tensor.is_contiguous()]


def _contiguous(*names: str) -> Callable[[Call], Sizes]:
    return lambda call: _copies(*(call[name] for name in names))


def _matrices(*names: str) -> Callable[[Call], Sizes]:
    """cuBLAS takes a matrix by rows or by columns, and nothing else."""

    def is_taken(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return 1 in (rows, columns) or (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return lambda call: [call[name].nbytes for name in names if call[name].dim() > 1 and not is_taken(call[name])]


def _converted(call: Call) -> Sizes:
    """The input is converted whole before it is summed, except from half precision to float32."""
    source, out = call["self"], call["out"]
    whole = not (source.is_floating_point() or source.is_complex())
    usual = out.dtype if out is not None else torch.int64 if whole else source.dtype
    dtype = usual if call["dtype"] is None else call["dtype"]
    as_it_goes = source.dtype in REDUCED and dtype == torch.float32 and call.family in ("sum", "mean", "prod")
    return [] if dtype == source.dtype or as_it_goes else [source.numel() * dtype.itemsize]


def _unreduced(call: Call) -> Sizes:
    """A loss is computed for each element first."""
    return [call["self"].nbytes] if call["reduction"] else []


def _sort(call: Call) -> Sizes:
    source = call["self"]
    if source.shape[call["dim"]] <= _SORTED_IN_PLACE:
        return []
    return [source.nbytes, source.numel() * _INDEX, source.numel() * _INDEX]


def _embedding_backward(call: Call) -> Sizes:
    """Rows with the same index are summed ten at a time, and there is room for the worst case."""
    count = call["indices"].numel()
    partial_sums = count // 10 + min(count, call["num_weights"]) if count > _FEW_INDICES else 0
    return [*_copies(call["grad_output"]), partial_sums * call["grad_output"].shape[-1] * _FLOAT]


def _convolution(call: Call) -> Sizes:
    """cuDNN gets every tensor in one layout. Its own workspace is not known."""
    tensors = [call[name] for name in ("input", "weight", "grad_output") if call[name] is not None]
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].dim(), torch.contiguous_format)
    wants_last = any(not each.is_contiguous() and each.is_contiguous(memory_format=last) for each in tensors[:2])
    layout = last if wants_last else torch.contiguous_format
    return [each.nbytes for each in tensors if not each.is_contiguous(memory_format=layout)]


def _flash_backward(call: Call) -> Sizes:
    """The query's gradient is summed in float32, and a shared key or value has a gradient for each head."""
    batch, heads, length, features = call["query"].shape
    rows = batch * heads * rounded(length, 128)
    shared = [each.nbytes // each.shape[1] * heads for each in (call["key"], call["value"]) if each.shape[1] != heads]
    by_token = (call[name].transpose(1, 2) for name in ("grad_out", "out"))
    return [*_copies(*by_token), rows * _FLOAT, rows * rounded(features, 32) * _FLOAT, *shared]


def _efficient_backward(call: Call) -> Sizes:
    batch, heads, length, features = call["query"].shape
    sums = rounded(length, 128) * rounded(features, 64)
    if features > 128 and call["query"].dtype in REDUCED:  # the other two gradients no longer fit the registers
        sums += 3 * rounded(call["key"].shape[2], 128) * rounded(features, 64) // 4
    return [*_copies(call["grad_out_"].transpose(1, 2)), batch * heads * sums * _FLOAT]


def _product_of_softmax(call: Call) -> Sizes:
    return [call["grad_output"].nbytes, *_copies(call["output"]), *_copies(call["grad_output"])]


_SIZES: dict[str, Callable[[Call], Sizes]] = {
    **dict.fromkeys(("sum", "mean", "prod"), _converted),
    **dict.fromkeys(("cumsum", "cumprod"), lambda call: _converted(call) or _copies(call["self"])),
    **dict.fromkeys(("_softmax", "_log_softmax", "topk", "nll_loss_forward"), _contiguous("self")),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _contiguous("input")),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), _contiguous("grad_out", "input")),
    **dict.fromkeys(("mm", "bmm"), _matrices("self", "mat2")),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss"), _unreduced),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    "addmm": _matrices("mat1", "mat2"),
    "baddbmm": _matrices("batch1", "batch2"),
    "_softmax_backward_data": _product_of_softmax,
    "_log_softmax_backward_data": _contiguous("grad_output", "output"),
    "multinomial": lambda call: [call["self"].nbytes],
    "count_nonzero": lambda call: [call["self"].numel(), call["self"].numel() * _INDEX],
    "sort": _sort,
    "embedding_dense_backward": _embedding_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}


def are_known(name: str) -> bool:
    return family(name) in _SIZES


@core.answers("temporaries")
def _sizes(op: str, values: Sequence[Any]) -> tuple[int, ...]:
    """The arguments are meta tensors."""
    call = Call(op, values)
    try:
        return tuple(_SIZES[call.family](call))
    except (IndexError, ValueError):  # the arguments have the wrong dimensions, and the kernel says so
        return ()
    except Exception:
        records.write_fault(f"sizing the temporaries of {op}")
        return ()
