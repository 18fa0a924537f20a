"""Where CUDA's dtypes differ from the CPU's: what it refuses, and what is computed in float32 here."""

from __future__ import annotations

import re

import torch

from drygpu.machine.rules.call import Call, Refusal, refusal

INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
WHOLE = INTEGERS | BOOL
HALF, BFLOAT = frozenset({torch.float16}), frozenset({torch.bfloat16})
REDUCED = HALF | BFLOAT

_NAMES = {
    torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int", torch.int64: "Long",
    torch.bool: "Bool", torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float",
    torch.float64: "Double", torch.complex32: "ComplexHalf", torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}  # fmt: skip
_CPP_NAMES = {
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long int",
    torch.int32: "int",
}

# Dtypes that the CPU has a kernel for and CUDA has not, with the name of CUDA's kernel.
CPU_ONLY: dict[str, tuple[frozenset[torch.dtype], str]] = {
    "mm": (WHOLE, "addmm_cuda"),
    "addmm": (WHOLE, "addmm_cuda"),
    "_addmm_activation": (WHOLE, "addmm_cuda"),
    "addbmm": (WHOLE, "addmm_cuda"),
    "bmm": (WHOLE, "baddbmm_cuda"),
    "baddbmm": (WHOLE, "baddbmm_cuda"),
    "addmv": (WHOLE, "addmv_impl_cuda"),
    "dot": (WHOLE, "dot"),
    "vdot": (WHOLE, "dot"),
    "avg_pool2d": (WHOLE, "avg_pool2d_out_cuda_frame"),
    "avg_pool3d": (WHOLE, "avg_pool3d_out_cuda"),
    "max_pool2d_with_indices": (WHOLE, "max_pool2d_with_indices_out_cuda_frame"),
    "max_pool3d_with_indices": (WHOLE, "max_pool3d_with_indices_out_frame"),
    "upsample_linear1d": (WHOLE, "upsample_linear1d_out_frame"),
    "upsample_bilinear2d": (WHOLE, "upsample_bilinear2d_out_frame"),
    "upsample_bicubic2d": (WHOLE, "upsample_bicubic2d_out_frame"),
    "upsample_trilinear3d": (WHOLE, "upsample_trilinear3d_out_frame"),
    "_upsample_bilinear2d_aa": (WHOLE, "upsample_bilinear2d_out_frame"),
    "_upsample_bicubic2d_aa": (WHOLE, "upsample_bilinear2d_out_frame"),
}

MATRIX_PRODUCTS = ("mm", "addmm", "_addmm_activation", "addbmm", "bmm", "baddbmm", "addmv", "dot", "vdot")
CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_NORMS = ("native_layer_norm", "native_group_norm")

# A mix of dtypes is judged for these, since widening would hide it or the CPU would accept it.
SAME_DTYPE = frozenset({*MATRIX_PRODUCTS, "convolution", "_convolution", *_NORMS})

# Computed in float32: the CPU lacks the dtype, is very slow at it, or keeps its statistics narrower than CUDA.
WIDENED: dict[str, frozenset[torch.dtype]] = {
    **dict.fromkeys((*MATRIX_PRODUCTS, *CONVOLUTIONS), REDUCED | {torch.complex32}),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), REDUCED),
    **dict.fromkeys(("avg_pool3d", "avg_pool3d_backward"), REDUCED),
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), HALF | {torch.complex32}),
}

# The results of those that stay in float32.
WIDE_RESULTS = {"native_layer_norm": (1, 2)}


def name_of(dtype: torch.dtype | None) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch.").capitalize())


def not_implemented(kernel: str, dtype: torch.dtype | None) -> Refusal:
    return refusal(f"\"{kernel}\" not implemented for '{name_of(dtype)}'", "NotImplementedError")


def judged(family: str) -> frozenset[torch.dtype]:
    """The dtypes that `check` may refuse for this operator."""
    if family.startswith("_fft_"):
        return WIDENED[family]
    if family in CONVOLUTIONS:
        return WHOLE
    return CPU_ONLY.get(family, (frozenset(), ""))[0]


def _mix(call: Call) -> Refusal | None:
    tensors = [operand.tensor for operand in call.operands]
    other = next((tensor.dtype for tensor in tensors if tensor.dtype != call.dtype), None)
    if other is None or "out_dtype" in call.arguments:
        return None
    first, second = name_of(call.dtype), name_of(other)
    if call.family in CONVOLUTIONS:
        image, weight, bias = call["input"], call["weight"], call["bias"]
        if bias is not None and bias.dtype != image.dtype:
            kinds = (_CPP_NAMES.get(tensor.dtype, name_of(tensor.dtype)) for tensor in (image, bias))
            return refusal("Input type ({}) and bias type ({}) should be the same".format(*kinds))
        return refusal(f"Input type ({image.type()}) and weight type ({weight.type()}) should be the same")
    if call.family == "mm" and call["mat2"].dtype != call.dtype:
        kinds = (_CPP_NAMES.get(dtype, name_of(dtype)) for dtype in (call.dtype, other))
        return refusal("expected mat1 and mat2 to have the same dtype, but got: {} != {}".format(*kinds))
    if call.family in ("addmm", "_addmm_activation"):
        for name in ("self", "mat1"):
            if call[name].dtype != call["mat2"].dtype:
                found = f"{name_of(call[name].dtype)} and {name_of(call['mat2'].dtype)}"
                return refusal(f"{name} and mat2 must have the same dtype, but got {found}")
    if call.family in ("dot", "vdot"):
        return refusal(f"dot : expected both vectors to have same dtype, but found {first} and {second}")
    return refusal(f"expected scalar type {first} but found {second}")


def _fft(call: Call) -> Refusal | None:
    sizes = [call["self"].shape[dim] for dim in call["dim"]]
    if call.family == "_fft_c2r":
        sizes[-1] = call["last_dim_size"]
    if any(size & (size - 1) for size in sizes):
        return refusal(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
            f"but got a signal size of{sizes}"
        )
    return None


def check(call: Call) -> Refusal | None:
    """CUDA's refusal of this call's dtypes, if it has one."""
    if call.family in SAME_DTYPE and (mixed := _mix(call)):
        return mixed
    if call.dtype not in judged(call.family):
        return None
    if call.family.startswith("_fft_"):
        return _fft(call)
    if call.family in CONVOLUTIONS:
        return refusal(f"getCudnnDataTypeFromScalarType() not supported for {name_of(call.dtype)}")
    if call.family in MATRIX_PRODUCTS and not all(operand.tensor.numel() for operand in call.operands):
        return None
    return not_implemented(CPU_ONLY[call.family][1], call.dtype)


def reword(message: str) -> Refusal | None:
    """A dtype that neither backend has is refused in the CPU kernel's name; say CUDA's."""
    if re.fullmatch(r"\"\w*cpu\w*\" not implemented for '\w+'", message):
        return refusal(message.replace("cpu", "cuda"), "NotImplementedError")
    return None
