"""Where CUDA's dtypes differ from the CPU's: what it refuses, and what is computed in float32 here."""

from __future__ import annotations

import re
import traceback

import torch

from drygpu.machine import compat
from drygpu.machine.rules.call import Call, Refusal, refusal

INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
WHOLE = INTEGERS | BOOL
HALF, BFLOAT = frozenset({torch.float16}), frozenset({torch.bfloat16})
REDUCED = HALF | BFLOAT
FLOATS = REDUCED | {torch.float32, torch.float64}
MASKS = BOOL | {torch.uint8}  # an index of one of these selects elements, where any other gives positions
COMPLEX_HALF = frozenset({torch.complex32})
COMPLEX = COMPLEX_HALF | {torch.complex64, torch.complex128}

_NAMES = {
    torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int", torch.int64: "Long",
    torch.bool: "Bool", torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float",
    torch.float64: "Double", torch.complex32: "ComplexHalf", torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble", torch.uint16: "UInt16", torch.uint32: "UInt32", torch.uint64: "UInt64",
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
    "mm": (WHOLE | COMPLEX_HALF, "addmm_cuda"),
    "addmm": (WHOLE | COMPLEX_HALF, "addmm_cuda"),
    "_addmm_activation": (WHOLE | COMPLEX_HALF, "addmm_cuda"),
    "addbmm": (WHOLE | COMPLEX_HALF, "addmm_cuda"),
    "bmm": (WHOLE | COMPLEX_HALF, "baddbmm_cuda"),
    "baddbmm": (WHOLE | COMPLEX_HALF, "baddbmm_cuda"),
    "addmv": (WHOLE | COMPLEX_HALF, "addmv_impl_cuda"),
    "dot": (WHOLE | COMPLEX_HALF, "dot"),
    "vdot": (WHOLE | COMPLEX_HALF, "dot"),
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
    "addcmul": (COMPLEX_HALF, "addcmul_cuda"),
    "all": (COMPLEX_HALF, "and_cuda"),
    "any": (COMPLEX_HALF, "or_cuda"),
    "aminmax": (COMPLEX, "aminmax_cuda"),
    "igamma": (REDUCED, "igamma_cuda"),
    "igammac": (REDUCED, "igammac_cuda"),
    "histc": (BFLOAT, "histc"),
    "index_reduce": (BOOL | COMPLEX, "index_reduce"),
    "native_dropout_backward": (WHOLE | COMPLEX, "masked_scale"),
    "_fused_rms_norm": (WHOLE, "LayerNormKernelImpl"),
    "_embedding_bag": (WHOLE | COMPLEX, "embedding_bag_cuda"),
    "_embedding_bag_forward_only": (WHOLE | COMPLEX, "embedding_bag_cuda"),
}

MATRIX_PRODUCTS = ("mm", "addmm", "_addmm_activation", "addbmm", "bmm", "baddbmm", "addmv", "dot", "vdot")
CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_NORMS = ("native_layer_norm", "native_group_norm")

# A mix of dtypes is judged for these, since widening would hide it or the CPU would accept it.
SAME_DTYPE = frozenset(
    {*MATRIX_PRODUCTS, "convolution", "_convolution", *_NORMS, "multi_margin_loss", "sparse_sampled_addmm"}
)

_COMPLEX_HALF_ON_CUDA = """acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp log sqrt rsqrt sigmoid angle
    div pow ldexp lerp logaddexp sum prod flip gather scatter eye trace channel_shuffle""".split()
_REDUCED_ON_CUDA = """avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward rrelu_with_noise _pdist_backward""".split()

# Computed in float32: the CPU lacks the dtype, is very slow at it, or keeps its statistics narrower than CUDA.
WIDENED: dict[str, frozenset[torch.dtype]] = {
    **dict.fromkeys(_COMPLEX_HALF_ON_CUDA, COMPLEX_HALF),
    **dict.fromkeys((*MATRIX_PRODUCTS, *CONVOLUTIONS, *_REDUCED_ON_CUDA), REDUCED),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), REDUCED),
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), REDUCED | COMPLEX_HALF),
}
WIDENED_SPARSE = dict.fromkeys(("sparse_sampled_addmm", "addmm", "addmv", "mm"), REDUCED)

# The positions of the results that stay in float32 when an operator is widened.
WIDE_RESULTS = {"native_layer_norm": (1, 2)}

_NO_KERNEL = "NotImplementedError" if compat.since(compat.MISSING_DTYPE_IS_NOT_IMPLEMENTED) else "RuntimeError"


def name_of(dtype: torch.dtype | None) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch.").capitalize())


def wrong_scalar_type(expected: torch.dtype | None, found: torch.dtype) -> str:
    return f"expected scalar type {name_of(expected)} but found {name_of(found)}"


def not_implemented(kernel: str, dtype: torch.dtype | None) -> Refusal:
    return refusal(f"\"{kernel}\" not implemented for '{name_of(dtype)}'", _NO_KERNEL)


def judged(family: str) -> frozenset[torch.dtype]:
    """The dtypes with which Python judges this operator."""
    if family.startswith("_fft_"):
        return HALF | COMPLEX_HALF
    if family in CONVOLUTIONS:
        return WHOLE
    lacking, _ = CPU_ONLY.get(family, (frozenset(), ""))
    return lacking


def _mix(call: Call) -> Refusal | None:
    tensors = [operand.tensor for operand in call.operands if operand.name != "target"]
    other = next((tensor.dtype for tensor in tensors if tensor.dtype != call.dtype), None)
    if other is None or "out_dtype" in call.arguments:
        return None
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
    if call.family == "addmv":
        kinds = (name_of(tensor.dtype) for tensor in tensors)
        return refusal("addmv input tensors must have the same dtype, but got {}, {}, and {}".format(*kinds))
    if call.family in ("dot", "vdot"):
        found = f"{name_of(call.dtype)} and {name_of(other)}"
        return refusal(f"dot : expected both vectors to have same dtype, but found {found}")
    return refusal(wrong_scalar_type(call.dtype, other))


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
    if call.family in CONVOLUTIONS and call["transposed"] and max(call["output_padding"]) >= min(call["stride"]):
        return not_implemented(f"slow_conv_transpose{max(len(call['stride']), 2)}d_out_cuda", call.dtype)
    if call.family in CONVOLUTIONS:
        return refusal(f"getCudnnDataTypeFromScalarType() not supported for {name_of(call.dtype)}")
    if call.family in MATRIX_PRODUCTS and not all(operand.tensor.numel() for operand in call.operands):
        return None
    if call.family.startswith("igamma") and call["other"].dtype != call.dtype:  # promoted to float32
        return None
    _, kernel = CPU_ONLY[call.family]
    return not_implemented(kernel, call.dtype)


def _goes_to_cudnn(call: Call) -> bool:
    """F.batch_norm and `_batch_norm_with_update` use cuDNN for images. A direct call of the native one does not."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    chooses = call.family == "_batch_norm_with_update" or any(file.endswith("torch/nn/functional.py") for file in files)
    return chooses and call.operands[0].tensor.dim() > 2


def reword(call: Call, message: str) -> Refusal | None:
    """CUDA's words for a dtype that neither backend has, where the CPU's kernel has refused it."""
    if message.startswith("mixed dtype (CPU)"):
        return _mix(call)
    if "not implemented for '" in message and "batch_norm" in call.family and _goes_to_cudnn(call):
        return refusal(f"getCudnnDataTypeFromScalarType() not supported for {name_of(call.dtype)}")
    if "not implemented for '" in message and call.name == "bernoulli_.Tensor" and not call["p"].is_floating_point():
        return refusal(f"expected probabilities tensor to have floating type, got {name_of(call['p'].dtype)}")
    if message.startswith("sparse_sampled_addmm: Expected self to be a floating-point"):
        if not (call["mat1"].numel() and call["mat2"].numel()):  # no kernel runs, and the result is only scaled
            return refusal(f"result type Float can't be cast to the desired output type {name_of(call.dtype)}")
        return not_implemented("sampled_addmm_out_sparse_csr", call.dtype)
    if re.fullmatch(r"\"\w*cpu\w*\" not implemented for '\w+'", message):
        return refusal(message.replace("cpu", "cuda"), _NO_KERNEL)
    return None
