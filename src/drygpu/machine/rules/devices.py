"""Which mixes of devices CUDA accepts, and its error messages for the rest.

Most operators want one device, checked by a generated wrapper or by TensorIterator: torch's operator table says
which. This file holds the exceptions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from drygpu.machine import compat
from drygpu.machine.rules import schema
from drygpu.machine.rules.call import Call, Operand, Refusal, refusal

_POLYNOMIALS = [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"] + [
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
]
_BINARY = """add sub rsub mul div floor_divide remainder fmod pow eq ne lt le gt ge maximum minimum fmax fmin atan2
    hypot copysign xlogy heaviside bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    __lshift__ __rshift__ logical_and logical_or logical_xor special_xlog1py special_zeta""".split()

# Where the generated check is off, one of these arguments may be a 0-dim CPU tensor.
CPU_SCALARS = {
    **dict.fromkeys(_BINARY, "self other exponent values"),
    **dict.fromkeys((f"special_{name}" for name in _POLYNOMIALS), "x n"),
    "addcmul": "tensor2" if compat.since(compat.ADDCMUL_TAKES_A_CPU_SCALAR) else "",
    "lerp": "weight",
    "where": "condition self other",
    "fill": "value",
    "masked_fill": "value",
    "index_fill": "value",
    "_index_put_impl": "values",
}

FUSED_STEPS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")

# Arguments that may always be on the CPU.
CPU_ARGUMENTS = {
    "index": "indices",
    "_index_put_impl": "indices",
    "bernoulli": "p",
    "_ctc_loss": "input_lengths target_lengths",
    "_ctc_loss_backward": "input_lengths target_lengths",
    "_nested_from_padded": "cpu_nested_shape_example",
    "_nested_view_from_buffer": "nested_size nested_strides offsets",
    "_scaled_dot_product_efficient_attention_backward": "philox_seed philox_offset",
    **dict.fromkeys(FUSED_STEPS, "lr"),
}

_SWAP_TERMS = " However, CPU Scalar support for tensor2 is supported, please swap your tensor1 and tensor2 terms."
_SAME = "Expected all tensors to be on the same device"


def wrapper_check(operands: list[Operand], method: str | None = None) -> Refusal | None:
    """The generated check: `out=` tensors first, then positional ones, with no exception for CPU scalars."""
    visited = [each for each in operands if each.is_out] + [each for each in operands if not each.keyword]
    for operand in visited[1:]:
        if operand.tensor.device != visited[0].tensor.device:
            return refusal(
                f"{_SAME}, but got {operand.name} is on {operand.tensor.device}, different from other tensors on "
                f"{visited[0].tensor.device}" + (f" (when checking argument in method {method})" if method else "")
            )
    return None


def iterator_check(operands: Iterable[Operand], scalars: Iterable[str] = ()) -> Refusal | None:
    """TensorIterator's check: outputs first, the first GPU decides, and one CPU scalar may be allowed."""
    ordered = sorted(operands, key=lambda operand: not operand.written)
    common = next((each.tensor.device for each in ordered if not each.tensor.is_cpu), None)
    excused = False
    for name, tensor, written, *_ in ordered:
        if common is None or tensor.device == common:
            continue
        if name in scalars and tensor.is_cpu and tensor.dim() == 0 and not written:
            if excused:
                return refusal("Trying to pass too many CPU scalars to non-CPU kernel!")
            excused = True
        else:
            return refusal(f"{_SAME}, but found at least two devices, {common} and {tensor.device}!")
    return None


def _only(call: Call, *names: str) -> list[Operand]:
    return [operand for name in names for operand in call.operands if operand.name == name]


def _without(call: Call, *names: str) -> list[Operand]:
    return [operand for operand in call.operands if operand.name not in names]


def _out_check(call: Call) -> Refusal | None:
    inputs = [operand.tensor.device for operand in call.operands if not operand.is_out]
    for operand in call.operands:
        if operand.is_out and inputs and operand.tensor.device != inputs[0]:
            return refusal(f"Expected out tensor to have device {inputs[0]}, but got {operand.tensor.device} instead")
    return None


def _index(call: Call) -> Refusal | None:
    device = call["self"].device
    if any(not each.tensor.is_cpu and each.tensor.device != device for each in _only(call, "indices")):
        return refusal(f"indices should be either on cpu or on the same device as the indexed tensor ({device})")
    return _out_check(call)


def _index_put(call: Call) -> Refusal | None:
    target, values = call["self"], call["values"]
    if values.device == target.device or values.dim() == 0:
        return None
    if call["accumulate"] and target.is_cuda:
        return refusal(f"expected device {target.device} but got device {values.device} for value tensor")
    return iterator_check(_only(call, "self", "values"))


def _masked_fill(call: Call) -> Refusal | None:
    target, mask = call["self"], call["mask"]
    if target.is_cpu and isinstance(call["value"], torch.Tensor):
        return refusal("masked_fill_: Expected inputs to be on same device")
    if mask.device != target.device:
        return refusal(
            f"expected self and mask to be on the same device, but got mask on {mask.device} "
            f"and self on {target.device}"
        )
    return None


def _where(call: Call) -> Refusal | None:
    device = next((each.tensor.device for each in call.operands if each.tensor.is_cuda), None)
    unmoved = [each for each in call.operands if each.tensor.dim() or each.is_out or each.tensor.device == device]
    return iterator_check(unmoved)


def _goes_to_mkldnn(image: torch.Tensor, weight: torch.Tensor, groups: int) -> bool:
    """Which CPU backend torch picks for a CPU input, as each has its own error. The sizes are from `use_mkldnn`."""
    large = groups > 1 or min(weight.shape[-2:], default=0) > 3 or image.shape[0] > 1 or image.numel() > 20480
    return image.dtype == torch.float32 and large


def _addcmul(call: Call) -> Refusal | None:
    if not CPU_SCALARS["addcmul"]:
        return iterator_check(call.operands)
    for name, advice in (("self", ""), ("tensor1", _SWAP_TERMS)):
        if call[name].is_cpu and call[name].dim() == 0:
            return refusal(
                f"CPU Scalar support for {name} argument is not supported when calling addcmul on CUDA tensors.{advice}"
            )
    return iterator_check(call.operands, ["tensor2"])


def _ldexp(call: Call) -> Refusal | None:
    """An integer exponent has a kernel of its own, which takes no CPU scalar. Any other ends in `mul`."""
    base, exponent = call["self"], call["other"]
    own_kernel = base.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex())
    return iterator_check(call.operands, () if own_kernel else ("self", "other"))


def _convolution(call: Call) -> Refusal | None:
    if compat.since(compat.CONVOLUTION_CHECKS_DEVICES_FIRST):
        return wrapper_check(call.operands)
    image, weight, bias = call["input"], call["weight"], call["bias"]
    if image.is_cpu and not _goes_to_mkldnn(image, weight, call["groups"]):
        dimensions = max(weight.dim() - 2, 2)
        kernel = f"_slow_conv_transpose{dimensions}d" if call["transposed"] else "__slow_conv2d_forward"
        return wrapper_check(call.operands, f"wrapper_CUDA_{kernel}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.type() != image.type():
            message = f"Input type ({image.type()}) and {name} type ({other.type()}) should be the same"
            if image.is_cpu:
                message += f" or input should be a MKLDNN tensor and {name} is a dense tensor"
            return refusal(message)
    method = "wrapper_CUDA__cudnn_convolution" + ("_transpose" if call["transposed"] else "")
    return wrapper_check(_only(call, "input", "weight"), method) or iterator_check(_only(call, "input", "bias"))


def _batch_norm(call: Call) -> Refusal | None:
    through_cudnn = call["input"].is_cuda and call["input"].dim() > 2 and torch.backends.cudnn.enabled
    return wrapper_check(call.operands, f"wrapper_CUDA__{'cudnn' if through_cudnn else 'native'}_batch_norm")


def _searchsorted(call: Call) -> Refusal | None:
    boundaries, sorter = call["sorted_sequence"], call["sorter"]
    wrong = wrapper_check(call.operands, _method(call))
    if wrong is None and sorter is not None and sorter.device != boundaries.device:
        return refusal(
            "torch.searchsorted(): sorter and boundary tensors should have same device type, but got sorter tensor "
            f"device type {sorter.device} and input value tensor device type {boundaries.device}"
        )
    return wrong


def _fused_step(call: Call) -> Refusal | None:
    operands = [each._replace(keyword=False) for each in _without(call, "lr")]
    if isinstance(call["lr"], torch.Tensor) and call["lr"].is_cuda and call["lr"].device != operands[0].tensor.device:
        return refusal("lr must be on the same GPU device as the params")
    return wrapper_check(operands, _method(call))


def _foreach(call: Call) -> Refusal | None:
    """The core checks the lists position by position. This covers a single tensor that is passed as the scalar."""
    scalar, places = call["other"], {operand.tensor.device for operand in _only(call, "self")}
    place = places.pop() if len(places) == 1 else None
    if not isinstance(scalar, torch.Tensor) or scalar.dim() or place is None or place.type != "cuda":
        return None
    if call.family == "_foreach_add":
        return refusal(f"scalar tensor is expected to be on {place} but is on {scalar.device}")
    return refusal(f"scalar tensor expected to be on {place} but is on {scalar.device}") if scalar.is_cuda else None


_SPECIAL: dict[str, Callable[[Call], Refusal | None]] = {
    "index": _index,
    "ldexp": _ldexp,
    "_index_put_impl": _index_put,
    "masked_fill": _masked_fill,
    "index_fill": lambda call: iterator_check(_without(call, "value")),
    "fill": lambda call: None,
    "bernoulli": lambda call: None,
    "addcmul": _addcmul,
    "where": _where,
    "convolution": _convolution,
    "_convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "searchsorted": _searchsorted,
    **dict.fromkeys(FUSED_STEPS, _fused_step),
}


def _method(call: Call) -> str:
    """The name of the generated wrapper, which torch's error quotes."""
    base, _, overload = call.name.partition(".")
    entry = schema.table()[call.name]
    suffix = "_out" if any(operand.is_out for operand in call.operands) else ""
    layouts = {operand.tensor.layout for operand in call.operands} - {torch.strided}
    key = "CUDA" if not layouts else "SparseCUDA" if torch.sparse_coo in layouts else "SparseCsrCUDA"
    if entry.structured and key == "CUDA":
        return f"wrapper_CUDA_{base}{suffix}{'_' + overload if overload else ''}"
    return f"wrapper_{key}_{overload}_{base}{suffix}"


def check(call: Call) -> Refusal | None:
    """CUDA's refusal of this call's devices, if it has one."""
    if len({operand.tensor.device for operand in call.operands}) < 2:
        return None
    entry = schema.table().get(call.name)
    if entry is None:  # another package's operator
        return iterator_check(call.operands)
    if call.family.startswith("_foreach_"):
        return _foreach(call)
    if call.family in _SPECIAL:
        return _SPECIAL[call.family](call)
    operands = _without(call, *CPU_ARGUMENTS.get(call.family, "").split())
    if entry.checked:
        return wrapper_check(operands, _method(call)) or iterator_check(operands)
    if entry.structured and "keepdim" in call.arguments:  # a reduction
        return _out_check(call)
    return iterator_check(operands, CPU_SCALARS.get(call.family, "").split())
