"""Arguments other than devices and plain dtypes on which CUDA and the CPU disagree."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from drygpu.machine import unsupported
from drygpu.machine.rules import dtypes, limits
from drygpu.machine.rules.call import Call, Refusal, family, refusal
from drygpu.machine.rules.devices import FUSED_STEPS


def _least_squares(call: Call) -> Refusal | None:
    if call["driver"] not in (None, "gels"):
        return refusal("torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA")
    return None


def _integer_product(call: Call) -> Refusal | None:
    left, right = call["self"], call["mat2"]
    if left.dim() != 2 or right.dim() != 2:
        return None
    if left.shape[0] <= 16:
        return refusal(f"self.size(0) needs to be greater than 16, but got {left.shape[0]}")
    for name, size in (("self", left.shape[1]), ("mat2", right.shape[1])):
        if size == 0 or size % 8:
            return refusal(f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}")
    return None


def _scaled_product(call: Call) -> Refusal | None:
    if torch.cuda.get_device_capability(call["self"].device) < (8, 9):
        return refusal(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, or ROCm MI300+"
        )
    return None


def _scatter_reduce(call: Call) -> Refusal | None:
    if call.dtype in dtypes.BOOL | dtypes.COMPLEX and call["reduce"] not in ("sum", "add"):
        return dtypes.not_implemented("cuda_scatter_gather_base_kernel_func", call.dtype)
    return None


def _fused_step(call: Call) -> Refusal | None:
    """The CPU's kernels take the same layouts for granted, and compute nonsense without them."""
    lists = {name: items for name, items in call.arguments.items() if isinstance(items, list) and items}
    lists.pop("state_steps", None)
    for parameter, *others in zip(*lists.values(), strict=False):
        if parameter.dtype == torch.float32 and any(other.dtype == torch.bfloat16 for other in others[1:]):
            unsupported.refuse("a fused optimizer step whose state is bfloat16 and whose parameters are float32")
        alike = all(other.dtype == parameter.dtype and _strides(other) == _strides(parameter) for other in others)
        if not alike or not torch.ops.aten.is_non_overlapping_and_dense(parameter):
            *first, last = ["params", *list(lists)[1:]]
            return refusal(f"{', '.join(first)}, and {last} must have same dtype, device, and layout")
    return None


def _strides(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


def _packed_scalars(call: Call) -> Refusal | None:
    scalars = call["scalars"]
    return refusal(f"Expected scalars to be on CPU, got {scalars.device} instead.") if scalars.is_cuda else None


# By operator, or by one of its overloads.
_CHECKS: dict[str, Callable[[Call], Refusal | None]] = {
    "linalg_lstsq": _least_squares,
    "_int_mm": _integer_product,
    "_scaled_mm": _scaled_product,
    "_scaled_mm_v2": _scaled_product,
    "histc": lambda call: refusal("HalfTensor is not supported") if call.dtype == torch.float16 else None,
    "scatter_reduce": _scatter_reduce,
    **{f"{op}.{source}reduce": _scatter_reduce for op in ("scatter", "scatter_") for source in ("", "value_")},
    **dict.fromkeys(FUSED_STEPS, _fused_step),
    **{f"_foreach_addc{op}.Tensor": _packed_scalars for op in ("mul", "mul_", "div", "div_")},
}

# The CPU's ways of saying that it lacks something which CUDA has.
_CPU_LACKS = re.compile(
    r"(not (implemented|supported)|does not support) (on|for) (the )?CPU|only supported on CUDA|requires compiling "
    r"PyTorch with|MKL|mkldnn|could not create a primitive|Could not run '[\w:.]+' with arguments from the '\w*CPU'"
)


def is_checked(name: str) -> bool:
    """Whether Python must judge every call of this operator."""
    return name in _CHECKS or family(name) in _CHECKS or family(name) in limits.LIMITED


def check(call: Call) -> Refusal | None:
    checker = _CHECKS.get(call.name) or _CHECKS.get(call.family)
    return checker(call) if checker else None


def refuse_for_host_memory() -> None:
    unsupported.refuse(
        "a tensor that fits on the GPU but not in this machine's memory",
        "Add --shapes-only, with which large tensors take no memory.",
    )


def refuse_if_cuda_differs(call: Call, message: str) -> None:
    """Report the call as unsupported if the CPU's kernel has failed where CUDA's would not."""
    if "DefaultCPUAllocator" in message:
        refuse_for_host_memory()
    if _CPU_LACKS.search(message) and not message.startswith("Input type"):
        unsupported.refuse(
            f"this call of {call.op}, because the CPU's kernel lacks it ({message.splitlines()[0][:160]})"
        )
