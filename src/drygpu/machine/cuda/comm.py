"""Copies between the GPUs of one process: what DataParallel and torch.cuda.nccl are made of."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.machine.cuda.bindings import bind

_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum)  # in NCCL's order


def _on(tensor: Tensor, index: int) -> Tensor:
    return tensor.to(torch.device("cuda", index), non_blocking=True)


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(source, non_blocking=True) for target, source in zip(targets, sources, strict=True)]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to")
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError(
            f"Expected devices and chunk_sizes to be of same length, but got len(devices) = {len(devices)} and "
            f"len(chunk_sizes) = {len(sizes)}"
        )
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(list(sizes), dim)
    return list(map(_on, chunks, devices))


def _check_gatherable(tensors: Sequence[Tensor], dim: int) -> None:
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    expected = list(tensors[0].shape)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {index} has device {tensor.device}"
            )
        if tensor.dim() != len(expected):
            raise RuntimeError(
                f"Expected all input tensors to have the same number of dimensions, but tensor at index {index}has "
                f"{tensor.dim()} dimensions, (expected {len(expected)})"
            )
        expected[dim] = tensor.size(dim)
        if list(tensor.shape) != expected:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, but expected {expected}"
            )


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    _check_gatherable(tensors, dim)
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", destination)
    return torch.cat(
        [tensor.to(device, tensors[0].dtype, non_blocking=device.type == "cuda") for tensor in tensors], dim
    )


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return out.copy_(_gather(tensors, dim, out.get_device()))


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [list(tensors), *([_on(tensor.detach(), index) for tensor in tensors] for index in devices[1:])]


def _reduced(tensors: Sequence[Tensor], op: int) -> Tensor:
    return functools.reduce(_REDUCTIONS[op], (_on(tensor, tensors[0].get_device()) for tensor in tensors))


def _spread(tensor: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    return _copy_all(outputs, [tensor.reshape(output.shape) for output in outputs])


def _nccl_reduce_scatter(inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: int, *rest: Any) -> None:
    for part, output in zip(_reduced(inputs, op).flatten().chunk(len(outputs)), outputs, strict=True):
        _spread(part, [output])


def install() -> None:
    bind(
        _scatter=_scatter,
        _scatter_out=lambda tensor, outs, dim, streams: _copy_all(
            outs, tensor.split([out.size(dim) for out in outs], dim)
        ),
        _gather=_gather,
        _gather_out=_gather_out,
        _broadcast=lambda tensor, devices: [_on(tensor, index) for index in devices],
        _broadcast_out=_spread,
        _broadcast_coalesced=_broadcast_coalesced,
        _nccl_reduce=lambda inputs, output, root, op, *rest: _spread(_reduced(inputs, op), [output]),
        _nccl_all_reduce=lambda inputs, outputs, op, *rest: _spread(_reduced(inputs, op), outputs),
        _nccl_broadcast=lambda tensors, root, *rest: _spread(tensors[root], tensors),
        _nccl_all_gather=lambda inputs, outputs, *rest: _spread(
            _gather([each.flatten() for each in inputs], 0, None), outputs
        ),
        _nccl_reduce_scatter=_nccl_reduce_scatter,
        _nccl_version=lambda: 2 << 32 | 28 << 16 | 9,
        _nccl_version_suffix=lambda: b"",
    )
