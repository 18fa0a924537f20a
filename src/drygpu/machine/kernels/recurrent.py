"""LSTM, GRU and RNN as cuDNN runs them: whole, with its flat weights, its autocast and its refusals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from drygpu.machine import core
from drygpu.machine.kernels.registry import aten, dropped, keep_mask, next_seed, wide
from drygpu.machine.rules.dtypes import name_of

_CUDNN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_SECOND_DERIVATIVE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs "
    "due to limitations in the CuDNN API. To run double backwards, please disable the CuDNN backend temporarily "
    "while running the forward pass of your RNN. For example: \n"
    "with torch.backends.cudnn.flags(enabled=False):\n    output = model(inputs)"
)


class _GradientsToGpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: int, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else core.take_from_host(grad, device) for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError(_NO_SECOND_DERIVATIVE)


# Between these two nodes lies the CPU's own graph. They save what cuDNN does: all arguments and the first result.
# Reading them back raises if one has been changed in place.
class CudnnRnnInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        lent = tuple(map(core.lend_to_host, tensors))
        ctx.mark_non_differentiable(
            *(tensor for tensor, needed in zip(lent, ctx.needs_input_grad, strict=True) if not needed)
        )
        return lent

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        device = ctx.saved_tensors[0].get_device()
        if torch.is_grad_enabled():
            return _GradientsToGpu.apply(device, *grads)
        return _GradientsToGpu.forward(None, device, *grads)


class CudnnRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: int, train: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.train = train
        ctx.set_materialize_grads(False)
        results = tuple(core.take_from_host(tensor, device) for tensor in tensors)
        ctx.save_for_backward(results[0])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        if not ctx.train:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return None, None, *(None if grad is None else core.lend_to_host(grad) for grad in grads)


def _layers(
    run: Callable[..., Sequence[Tensor]],
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    count: int,
    p: float,
) -> Sequence[Tensor]:
    """All layers at once, or with dropout one by one, so that the GPU's generator draws the masks."""
    if not p or count == 1:
        return run(x, states, weights, count)
    per_layer = len(weights) // count
    finals = []
    for layer in range(count):
        if layer:
            x = dropped(x, keep_mask(x, p, next_seed()), p)
        own_states = [state.chunk(count)[layer] for state in states]
        x, *final = run(x, own_states, weights[layer * per_layer : (layer + 1) * per_layer], 1)
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _suits_cudnn(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    plain = all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in tensors)
    return (
        plain
        and torch.backends.cudnn.enabled
        and first.dtype in _CUDNN_DTYPES
        and first.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
    )


def _recurrent(op: Any, *args: Any) -> Any:
    packed = op._overloadname == "data"
    x, *batch_sizes = args[: 1 + packed]
    state, weights, has_biases, count, p, train, *layout = args[1 + packed :]
    states = state if isinstance(state, list) else [state]
    tensors = [x, *states, *weights]
    roles = ["input", *["hidden"] * len(states), *["parameter"] * len(weights)]
    device = x.get_device()
    for role, tensor in zip(roles, tensors, strict=True):
        if tensor.get_device() != device:
            raise RuntimeError(
                f"Input and {role} tensors are not at the same device, found input tensor at {x.device} and {role} "
                f"tensor at {tensor.device}"
            )
    if not _suits_cudnn(tensors) or any(sizes.is_cuda for sizes in batch_sizes):
        return op.decompose(*args)  # torch's own loop over cells, and its own refusals
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        tensors = [tensor.half() for tensor in tensors]
    dtype = tensors[0].dtype
    for role, tensor in zip(roles, tensors, strict=True):
        if tensor.dtype != dtype:
            raise RuntimeError(
                f"Input and {role} tensors are not the same dtype, found input tensor with {name_of(dtype)} and "
                f"{role} tensor with {name_of(tensor.dtype)}"
            )

    for name, tensor in zip(("hx", "cx"), states, strict=False):
        if not tensor.is_contiguous():
            raise RuntimeError(f"rnn: {name} is not contiguous")

    def run(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], count: int) -> Sequence[Tensor]:
        hidden = states if isinstance(state, list) else states[0]
        return op(x, *batch_sizes, hidden, weights, has_biases, count, 0.0, train, *layout)

    with torch.cuda.device(device), torch._C._DisableAutocast():
        host_x, *rest = map(wide, CudnnRnnInputs.apply(*tensors))
        results = _layers(run, host_x, rest[: len(states)], rest[len(states) :], count, p if train else 0)
        return CudnnRnn.apply(device, train, *(result.to(dtype) for result in results))


def _flatten_weights(weights: list[Tensor], *description: Any) -> Tensor:
    flat = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def install(library: Any) -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            kernel = core.callback(functools.partial(_recurrent, getattr(getattr(aten, name), overload)))
            for key in ("AutogradCUDA", "CUDA"):
                library.impl(f"{name}.{overload}", kernel, key)
    library.impl("_cudnn_rnn_flatten_weight", core.callback(_flatten_weights), "CUDA")
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in ("", ".Tensor"):
            library.impl(name + overload, core.callback(lambda *args: False), "CUDA")
