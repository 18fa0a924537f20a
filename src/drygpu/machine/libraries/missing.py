"""An error that comes only from this machine's lack of GPU software is `unsupported`, not the program's failure.

This module does not import torch, because such an import is often the program's first.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

from drygpu import usercode
from drygpu.findings import Finding, Location
from drygpu.machine.libraries import stand_ins
from drygpu.machine.unsupported import SWITCH_OFF
from drygpu.protocol import records
from drygpu.settings import STAND_INS

# Packages that need a GPU or a CUDA toolkit to be built or used, so that a machine without one is not expected to
# have them. One that pip installs anywhere, such as deepspeed, is an ordinary missing dependency.
_GPU_PACKAGES = frozenset(
    """amp_C apex apex_C causal_conv1d cudf cudnn cugraph cuml cupy cupyx cutlass deep_ep deep_gemm exllamav2 fbgemm_gpu
    flash_attn flash_attn_2_cuda flash_attn_3 flash_attn_interface flash_mla flashinfer fused_layer_norm_cuda
    fused_weight_gradient_mlp_cuda grouped_gemm mamba_ssm megablocks nvdiffrast nvidia nvidia.dali pycuda sageattention
    sgl_kernel tensorrt tensorrt_llm tinycudann torch_tensorrt transformer_engine transformer_engine_torch triton vllm
    xformers""".split()
)
_CUDA_SOFTWARE = re.compile(
    r"lib(cuda|cudart|cublas|cublasLt|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc|nvidia-ml|c10_cuda|torch_cuda)"
    r"\.so[.\d]*(?=: cannot open shared object file)"
    r"|CUDA_HOME(?= environment variable is not set| does not exist)"
    r"|nvcc(?='$)"  # as in "No such file or directory: '/usr/local/cuda/bin/nvcc'"
    r"|FlashAttention[34](?= has been toggled on.* installed)"  # transformers
    r"|CUDA driver library(?= cannot be found)"  # Numba
)


def review(exception: BaseException) -> None:
    """Write a finding if the error that ended the program comes from missing GPU software."""
    for error in reversed(list(_chain(exception))):  # the error that was raised first says best what is missing
        if found := _what_is_missing(error):
            places = [Location(frame.f_code.co_filename, at) for frame, at in traceback.walk_tb(error.__traceback__)]
            line = next((place for place in reversed(places) if usercode.is_user_file(place.file)), None)
            message, fix = found
            records.write_finding(Finding("unsupported", "unsupported", message, cause=line, fix=fix))
            return


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and the earlier ones that it only rewords.

    A handler rewords an error as an ImportError, a RuntimeError or an Exception. Any other is a bug in the handler.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        is_rewording = isinstance(error, ImportError) or type(error) in (RuntimeError, Exception)
        error = error.__cause__ or (error.__context__ if is_rewording else None)


def _what_is_missing(error: BaseException) -> tuple[str, str] | None:
    """What is missing, as a message and a fix."""
    if isinstance(error, AttributeError) and stand_ins.supplies(module := getattr(error.obj, "__name__", None)):
        return f"drygpu's stand-in for {module} has no `{error.name}`.", f"Check the spelling. {SWITCH_OFF}"
    if isinstance(error, ImportError) and error.name and stand_ins.supplies(error.name.partition(".")[0]):
        return f"drygpu's stand-in lacks this part of the package: {str(error).partition(' (')[0]}.", SWITCH_OFF
    if isinstance(error, ImportError) and (package := _absent_package(error)):
        message = f"The program needs {package}, a package for GPUs that is not installed here."
        if package in STAND_INS:
            return message, f"Pass `--with {package}`, so that libraries find drygpu's stand-in for it."
        return message, "Install triton, whose kernels drygpu runs." if package == "triton" else SWITCH_OFF
    if software := _CUDA_SOFTWARE.search(str(error)):
        return f"The program needs {software[0]}, which only a machine with CUDA has.", SWITCH_OFF
    return None


def _absent_package(error: ImportError) -> str | None:
    """Python's own error has the module's name. A library's "please install" has it only in its text."""
    if error.name:
        return error.name if isinstance(error, ModuleNotFoundError) and error.name in _GPU_PACKAGES else None
    words = re.findall(r"\w+", str(error).replace("-", "_"))
    return next((word for word in words if word in _GPU_PACKAGES and not stand_ins.installed(word)), None)
