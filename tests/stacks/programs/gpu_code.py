"""Compiled GPU code is refused by name. `fused.so` stands for an extension that nvcc built."""

import ctypes

import fused
import pytest
import torch
from torch.utils.cpp_extension import load_inline

x, library = torch.ones(2, device="cuda"), ctypes.CDLL("./fused.so")
assert fused.launch(x.cpu()) is not None and library.scale(None, 3) == 3
with pytest.raises(RuntimeError, match=r"cannot emulate fused\.launch"):
    fused.launch([x])  # finding: unsupported
with pytest.raises(RuntimeError, match=r"cannot emulate scale in fused\.so"):
    library.scale(ctypes.c_void_p(x.data_ptr()), 3)  # finding: unsupported
with pytest.raises(RuntimeError, match="CUDA extension inline"):
    load_inline("inline", "", cuda_sources="__global__ void f() {}", build_directory=".")  # finding: unsupported
with pytest.raises(RuntimeError, match="NVRTC kernel f"):
    torch.cuda._compile_kernel("__global__ void f() {}", "f")  # finding: unsupported
with pytest.raises(RuntimeError, match="jiterator kernel f"):
    torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x) { return x; }")(x)  # finding: unsupported
print("finished")
