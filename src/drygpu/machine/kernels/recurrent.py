"""The parts of cuDNN's RNNs that are off the fast path, which is in csrc/recurrent.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drygpu.machine import core, patch
from drygpu.machine.kernels.registry import aten


def _flatten_weights(weights: list[Tensor], *description: Any) -> Tensor:
    flat = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def install(library: Any) -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            # A call that cuDNN would not take gets torch's own loop over cells, and its refusals.
            by_cells = getattr(getattr(aten, name), overload).decompose
            library.impl(f"{name}.{overload}", core.callback(by_cells), core.PYTHON_KEY)
            core.native.route_recurrent(f"{name}.{overload}".encode())
    library.impl("_cudnn_rnn_flatten_weight", core.callback(_flatten_weights), "CUDA")
    patch.replace(torch, _use_cudnn_rnn_flatten_weight=lambda: True)
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in ("", ".Tensor"):
            library.impl(name + overload, core.callback(lambda *args: False), "CUDA")
