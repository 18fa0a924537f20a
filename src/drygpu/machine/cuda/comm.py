"""Copies between the GPUs of one process: what DataParallel, torch.cuda.comm and torch.cuda.nccl are made of."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import patch
from drygpu.machine.rules.call import require

Tensors = Sequence[Tensor]
Streams = Sequence[torch.Stream | None] | None

_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum)  # in NCCL's order


def _check_output_on_gpu(output: Tensor, position: int) -> None:
    require(
        output.is_cuda,
        f"Expected all output tensors to be CUDA tensors, but output tensor at index {position} has device "
        f"'{output.device}'",
    )


def _on(tensor: Tensor, index: int, layout: torch.memory_format = torch.preserve_format) -> Tensor:
    if index == tensor.get_device() >= 0:
        return tensor
    require(index >= 0, f"Expected non-negative device index, but got {index}")
    return tensor.to(torch.device("cuda", index), non_blocking=True, memory_format=layout)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    """The copies are contiguous, whatever the strides of the source."""
    layout = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
    return [_on(tensor, index, layout) for index in devices]


def _broadcast_out(tensor: Tensor, outputs: Tensors) -> list[Tensor]:
    for position, output in enumerate(outputs):
        _check_output_on_gpu(output, position)
        require(
            output.shape == tensor.shape,
            f"Expected all output tensors to have same shape as the source tensor {list(tensor.shape)}, but output "
            f"tensor at index {position} has shape {list(output.shape)}",
        )
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    first = devices[0]
    require(all(tensor.get_device() == first for tensor in tensors), f"All tensors must be on devices[0]: {first}")
    copies = [_broadcast(tensor.detach(), devices[1:]) for tensor in tensors]
    return [list(tensors), *([row[column] for row in copies] for column in range(len(devices) - 1))]


def _on_stream(streams: Streams, position: int, device: int) -> AbstractContextManager[Any]:
    stream = streams[position] if streams and position < len(streams) else None
    if stream is None:
        return nullcontext()
    require(
        stream.device_index == device,
        f"Expected the device associated with the stream at index {position} (was {stream.device_index}) to match the "
        f"device supplied at that index (expected {device})",
    )
    return torch.cuda.stream(stream)


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Streams
) -> Tensors:
    require(devices, "Expected at least one device to scatter to")
    if sizes is not None:
        require(
            len(sizes) == len(devices),
            f"Expected devices and chunk_sizes to be of same length, but got len(devices) = {len(devices)} and "
            f"len(chunk_sizes) = {len(sizes)}",
        )
    chunks = list(tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(list(sizes), dim))
    for position, index in enumerate(devices[: len(chunks)]):
        if index != tensor.get_device():
            with _on_stream(streams, position, index):
                chunks[position] = _on(chunks[position], index)
    return chunks


def _scatter_out(tensor: Tensor, outputs: Tensors, dim: int, streams: Streams) -> Tensors:
    require(outputs, "Expected at least one output tensor to scatter to")
    length, dim = tensor.size(dim), dim % tensor.dim()
    for position, output in enumerate(outputs):
        _check_output_on_gpu(output, position)
        require(
            output.dim() == tensor.dim() and (*output.shape[:dim], length, *output.shape[dim + 1 :]) == tensor.shape,
            f"Output tensor at index {position} has incorrect shape: {list(output.shape)}. Expected same shape except "
            f"for scatter dim {dim} as the source tensor: {list(tensor.shape)}",
        )
    sizes = [output.size(dim) for output in outputs]
    require(
        sum(sizes) == length,
        f"Total size for output tensors along scatter dim {dim} does not match the source tensor size at dim {dim}. "
        f"Expected {length}, but got total size {sum(sizes)}",
    )
    for position, (output, chunk) in enumerate(zip(outputs, tensor.split_with_sizes(sizes, dim), strict=True)):
        with _on_stream(streams, position, output.get_device()):
            output.copy_(chunk, non_blocking=True)
    return list(outputs)


def _gathered_shape(tensors: Tensors, dim: int) -> list[int]:
    require(tensors, "Expected at least one tensor to gather from")
    expected = list(tensors[0].shape)
    for position, tensor in enumerate(tensors):
        require(
            tensor.is_cuda,
            f"Expected all input tensors to be CUDA tensors, but tensor at index {position} has device "
            f"'{tensor.device}'",
        )
        require(
            tensor.dim() == len(expected),
            f"Expected all input tensors to have the same number of dimensions, but tensor at index {position}has "
            f"{tensor.dim()} dimensions, (expected {len(expected)})",
        )
        expected[dim] = tensor.size(dim)
        require(
            list(tensor.shape) == expected,
            f"Input tensor at index {position} has invalid shape {list(tensor.shape)}, but expected {expected}",
        )
    expected[dim] = sum(tensor.size(dim) for tensor in tensors)
    return expected


def _gather(tensors: Tensors, dim: int, destination: int | None) -> Tensor:
    _gathered_shape(tensors, dim)
    device = torch.device("cpu") if destination == -1 else torch.device("cuda", destination)
    return torch.cat(
        [tensor.to(device, tensors[0].dtype, non_blocking=device.type == "cuda") for tensor in tensors], dim
    )


def _gather_out(tensors: Tensors, out: Tensor, dim: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    require(list(out.shape) == shape, f"Expected out tensor to have shape {shape}, but got {list(out.shape)}")
    return out.copy_(_gather(tensors, dim, out.get_device()))


def _check_nccl(inputs: Tensors, outputs: Sequence[Tensor | None], gathered: int = 1, scattered: int = 1) -> None:
    """An output has `gathered / scattered` times the elements of an input."""
    require(inputs, "input sequence can't be empty")
    require(
        len(inputs) == len(outputs),
        f"inputs and outputs sequences have to be of the same length, but got input of length {len(inputs)} and output "
        f"of length {len(outputs)}",
    )

    def check_tensor(tensor: Tensor) -> None:
        require(tensor.is_cuda and not tensor.is_sparse, "input and output elements have to be cuda dense Tensors")
        require(tensor.dtype == inputs[0].dtype, "all inputs and outputs must be of the same Tensor dtype")
        require(tensor.is_contiguous(), "all inputs and outputs have to be contiguous")

    for position, (tensor, output) in enumerate(zip(inputs, outputs, strict=True)):
        check_tensor(tensor)
        require(tensor.numel() == inputs[0].numel(), "all inputs must have the same number of elements")
        if output is not None:
            check_tensor(output)
            require(output.device == tensor.device, "input and output must be on the same device")
            fits = output.numel() * scattered == tensor.numel() * gathered
            require(fits, "output must be of size input_size * size_multiplier")
        require(all(other.device != tensor.device for other in inputs[:position]), "inputs must be on unique devices")


def _joined(inputs: Tensors) -> list[Tensor]:
    """The inputs as flat tensors on the first one's GPU. They are detached, because autograd does not see NCCL."""
    return [_on(tensor.detach().view(-1), inputs[0].get_device()) for tensor in inputs]


def _reduced(inputs: Tensors, op: int) -> Tensor:
    return functools.reduce(_REDUCTIONS[op], _joined(inputs))


def _fill(outputs: Tensors, flat: Tensor) -> None:
    for output in outputs:
        output.data.view(-1).copy_(flat, non_blocking=True)


def _nccl_reduce(inputs: Tensors, output: Tensor, root: int, op: int, *rest: Any) -> None:
    require(0 <= root < len(inputs), "invalid root")
    _check_nccl(inputs, [output if position == root else None for position in range(len(inputs))])
    _fill([output], _reduced(inputs, op))


def _nccl_all_reduce(inputs: Tensors, outputs: Tensors, op: int, *rest: Any) -> None:
    _check_nccl(inputs, outputs)
    _fill(outputs, _reduced(inputs, op))


def _nccl_broadcast(tensors: Tensors, root: int, *rest: Any) -> None:
    require(0 <= root < len(tensors), "invalid root")
    _check_nccl(tensors, tensors)
    _fill([*tensors[:root], *tensors[root + 1 :]], tensors[root].detach().view(-1))


def _nccl_all_gather(inputs: Tensors, outputs: Tensors, *rest: Any) -> None:
    _check_nccl(inputs, outputs, gathered=len(inputs))
    _fill(outputs, torch.cat(_joined(inputs)))


def _nccl_reduce_scatter(inputs: Tensors, outputs: Tensors, op: int, *rest: Any) -> None:
    _check_nccl(inputs, outputs, scattered=len(inputs))
    for output, part in zip(outputs, _reduced(inputs, op).tensor_split(len(outputs)), strict=True):
        _fill([output], part)


def install() -> None:
    patch.replace(
        torch._C,
        _broadcast=_broadcast,
        _broadcast_out=_broadcast_out,
        _broadcast_coalesced=_broadcast_coalesced,
        _scatter=_scatter,
        _scatter_out=_scatter_out,
        _gather=_gather,
        _gather_out=_gather_out,
        _nccl_reduce=_nccl_reduce,
        _nccl_all_reduce=_nccl_all_reduce,
        _nccl_broadcast=_nccl_broadcast,
        _nccl_all_gather=_nccl_all_gather,
        _nccl_reduce_scatter=_nccl_reduce_scatter,
        _nccl_version=lambda: 2 << 32 | 28 << 16 | 9,  # 2.28.9
        _nccl_version_suffix=lambda: b"",
    )
