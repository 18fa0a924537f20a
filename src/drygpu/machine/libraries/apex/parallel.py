"""`apex.parallel`. Unlike torch's wrapper, apex's neither moves inputs nor shares buffers, and has no `no_sync`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

__all__ = ["DistributedDataParallel", "SyncBatchNorm", "convert_syncbn_model"]


def _flattened(tensors: Iterable[Tensor], communicate: Callable[[Tensor], Tensor]) -> None:
    """One collective for each dtype."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for group in by_dtype.values():
        flat = communicate(torch.cat([tensor.flatten() for tensor in group]))
        for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _from_first_rank(flat: Tensor) -> Tensor:
    dist.broadcast(flat, 0)
    return flat


class DistributedDataParallel(nn.Module):
    """Gradients are reduced at the end of the backward pass, as with `delay_allreduce=True`."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if shared_param is not None:
            raise ValueError("shared_param is no longer supported as an option.")
        if delay_allreduce and num_allreduce_streams > 1:
            raise ValueError("self.allreduce_different_streams may only be used if delay_allreduce=False.")
        if delay_allreduce and allreduce_trigger_params is not None:
            raise ValueError("Setting allreduce_trigger_params is only valid if delay_allreduce=False.")
        if dist.get_backend() == "nccl":
            is_on_gpu = all(parameter.is_cuda for parameter in module.parameters())
            assert is_on_gpu, "NCCL backend only supports model parameters to be on GPU."
        self.module, self.world_size = module, float(dist.get_world_size())
        self.message_size, self.delay_allreduce = message_size, delay_allreduce
        self.allreduce_always_fp32, self.gradient_average = allreduce_always_fp32, gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self._disable_allreduce = self._is_queued = False
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._queue_reduction)
        _flattened((parameter.data for parameter in module.parameters()), _from_first_rank)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._is_queued = False  # a backward pass that failed never ran its callback
        return self.module(*inputs, **kwargs)

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    def disable_allreduce(self) -> None:
        self._disable_allreduce = True

    def _queue_reduction(self, parameter: Tensor) -> None:
        if not (self._is_queued or self._disable_allreduce):
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce_gradients)

    def _reduce_gradients(self) -> None:
        self._is_queued = False
        _flattened((each.grad.data for each in self.module.parameters() if each.grad is not None), self._reduced)

    def _reduced(self, flat: Tensor) -> Tensor:
        flat = (flat.float() if self.allreduce_always_fp32 else flat).div_(self.gradient_predivide_factor)
        dist.all_reduce(flat)
        return flat.mul_(self.gradient_predivide_factor / self.world_size) if self.gradient_average else flat


class SyncBatchNorm(nn.SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        channels = -1 if self.channel_last else 1
        out = super().forward(input.movedim(channels, 1)).movedim(1, channels)
        return (out if z is None else out + z).relu() if self.fuse_relu else out


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        norm = SyncBatchNorm(module.num_features, *options, process_group, channel_last)
        for name, buffer in module.named_buffers():
            setattr(norm, name, buffer)
        for name, parameter in module.named_parameters():
            getattr(norm, name).data = parameter.detach().clone()
        return norm
    for name, child in module.named_children():
        module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return module
