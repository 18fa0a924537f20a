"""The operators that `torch.use_deterministic_algorithms(True)` refuses on CUDA and allows on the CPU."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

import torch

from drygpu.machine import compat
from drygpu.machine.rules.call import Call, Refusal, refusal

# The name in the message, by operator.
NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "max_pool3d_with_indices_backward": "max_pool3d_with_indices_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "replication_pad1d_backward": "replication_pad1d_backward_cuda",
    "replication_pad2d_backward": "replication_pad2d_backward_cuda",
    "replication_pad3d_backward": "replication_pad3d_backward_cuda",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "_embedding_bag_dense_backward": "embedding_bag_backward_cuda_max",
    "_embedding_bag_backward": "embedding_bag_backward_cuda_max",
    "histc": "_histc_cuda with floating point input",
    "bincount": "_bincount_cuda",
    "median": "median CUDA with indices output",
    "nanmedian": "median CUDA with indices output",
    "put": "put_",
    "scatter_reduce": "scatter_reduce_cuda_prod_",
    "index_reduce": "index_reduce_cuda",
}

# Those that are refused only for some arguments.
_ONLY_IF: dict[str, Callable[[Call], bool]] = {
    "nll_loss2d_forward": lambda call: call["reduction"] != 0,
    "_embedding_bag_dense_backward": lambda call: call["mode"] == 2,
    "_embedding_bag_backward": lambda call: call["mode"] == 2,
    "histc": lambda call: call["self"].is_floating_point(),
    "bincount": lambda call: call["weights"] is not None,
    "median": lambda call: "dim" in call.arguments,
    "nanmedian": lambda call: "dim" in call.arguments,
    "scatter_reduce": lambda call: call["reduce"] == "prod",
}

# A product with a bias may go to cuBLASLt, which needs no setting, so `addmm` is not here.
_ON_CUBLAS = ("mm", "bmm", "addmv", "baddbmm", "addbmm")
_WORKSPACE_SETTINGS = (":4096:8", ":16:8")

JUDGED = {*NONDETERMINISTIC, *(() if compat.since(compat.CUBLAS_NEEDS_NO_WORKSPACE_SETTING) else _ON_CUBLAS)}


def check(call: Call) -> Refusal | None:
    if call.family not in JUDGED or not torch.are_deterministic_algorithms_enabled():
        return None
    message = _without_workspace(call) if call.family in _ON_CUBLAS else _without_kernel(call)
    if message and torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(message, stacklevel=1)
        return None
    return refusal(message) if message else None


def _without_kernel(call: Call) -> str | None:
    if not _ONLY_IF.get(call.family, bool)(call):
        return None
    start = f"{NONDETERMINISTIC[call.family]} does not have a deterministic implementation, but you set "
    if torch.is_deterministic_algorithms_warn_only_enabled():
        return f"{start}'torch.use_deterministic_algorithms(True, warn_only=True)'."
    return (
        f"{start}'torch.use_deterministic_algorithms(True)'. You can turn off determinism just for this operation, or "
        "you can use the 'warn_only=True' option, if that's acceptable for your application."
    )


def _without_workspace(call: Call) -> str | None:
    inputs = [operand.tensor for operand in call.operands if not operand.is_out]
    if not all(tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() for tensor in inputs):
        return None
    if os.environ.get("CUBLAS_WORKSPACE_CONFIG") in _WORKSPACE_SETTINGS:
        return None
    return (
        "Deterministic behavior was enabled with either `torch.use_deterministic_algorithms(True)` or "
        "`at::Context::setDeterministicAlgorithms(true)`, but this operation is not deterministic because it uses "
        "CuBLAS and you have CUDA >= 10.2. To enable deterministic behavior in this case, you must set an environment "
        "variable before running your PyTorch application: CUBLAS_WORKSPACE_CONFIG=:4096:8 or "
        "CUBLAS_WORKSPACE_CONFIG=:16:8."
    )
