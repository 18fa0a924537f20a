"""`apex.fp16_utils` and `apex.multi_tensor_apply`, which many programs import because apex's example does.

Few programs use them. The manual mixed precision of `fp16_utils` can be imported, and is `unsupported` when called.
"""

from __future__ import annotations

from typing import Any, NoReturn

from drygpu.machine import unsupported

_REFUSED = """BN_convert_float DynamicLossScaler FP16Model FP16_Optimizer LossScaler clip_grad_norm convert_module
    convert_network master_params_to_model_params model_grads_to_master_grads network_to_half prep_param_lists
    tofp16""".split()

__all__ = ["MultiTensorApply", "multi_tensor_applier", "to_python_float", *_REFUSED]


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Any, noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(2048 * 32)  # apex's chunk size


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class _Refused:
    """A class, so that `isinstance` and subclasses work."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported.refuse(f"apex.fp16_utils.{cls.__name__}")


globals().update({name: type(name, (_Refused,), {}) for name in _REFUSED})
