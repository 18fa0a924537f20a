"""Builds the stub for this interpreter's CUDA wheel, once."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCES = [Path(__file__).with_name(name).resolve() for name in ("runtime.c", "libraries.c")]
_STUBBED = re.compile(r"(__cuda|cuda|cu|nvrtc|nccl|cu(blas|dnn|fft|solver|sparse))[A-Z]\w+")
_NEEDS_NO_DEVICE = re.compile(
    r".*(Error(String|Name)|GetVersion)|cudnn(GetProperty|GetCudartVersion|DeriveBNTensorDescriptor"
    r"|(Create|Set|Get|Destroy)(Tensor|Filter)\w*Descriptor\w*)"
)
_GIVES_HANDLE = re.compile(
    r"\w+Create(WithFlags|_v2|Params|\w*Descriptor|\w*Info)?|ncclCommInitRank\w*|__cudaGetKernel"
)
_LAUNCHES = re.compile(r"\w*Launch\w*Kernel\w*|cu(blas|dnn|fft|solver|sparse)\w+")
_SIZE_PARAMETER = re.compile(r"(int|int64_t|size_t)\s*\*\s*(\w*size\w*|lwork|workspaceInBytes\w*)$", re.IGNORECASE)
_COMPILER_MACROS = "__device_builtin__ __host__ __device__ __align__(n) __builtin_align__(n) CUDARTAPI".split()


def environment() -> dict[str, str]:
    """The variables that put a process on the oracle."""
    folder = _built()
    preload = [str(folder / "libcuda.so.1"), str(folder / "nvrtc.so"), *os.environ.get("LD_PRELOAD", "").split()]
    return {
        "LD_PRELOAD": ":".join(preload),
        "USE_PYTORCH_KERNEL_CACHE": "0",  # the stub's empty kernels must never reach the cache that a real GPU reads
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's Triton versions of some operators need a driver
    }


def _built() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"The oracle needs a CUDA wheel of PyTorch, and {sys.executable} has no PyTorch.")
    torch = Path(spec.origin).parent
    version = runpy.run_path(str(torch / "version.py"))
    if not version["cuda"] or not any(torch.parent.glob("nvidia/*/include/driver_types.h")):
        sys.exit(f"The oracle needs a CUDA wheel with its nvidia-* packages, not torch {version['__version__']}.")
    digest = hashlib.sha256(f"{torch} {version['__version__']}".encode())
    for source in (*_SOURCES, Path(__file__)):
        digest.update(source.read_bytes())
    folder = Path(tempfile.gettempdir(), f"cuda-oracle-{os.getuid()}-{digest.hexdigest()[:12]}")
    if not folder.exists():
        if not shutil.which("gcc"):
            sys.exit("The oracle needs gcc to build its stub.")
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(tempfile.mkdtemp(dir=scratch))
            _compile(torch, version["cuda"], draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process built it first
                    raise
    if folder.stat().st_uid != os.getuid():
        sys.exit(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _compile(torch: Path, cuda: str, out: Path) -> None:
    includes = sorted(torch.parent.glob("nvidia/*/include"))
    (out / "generated.c").write_text(_generate(torch, includes))
    # The wheel's headers include these two files of the CUDA compiler's, which the wheel lacks.
    (out / "crt").mkdir()
    (out / "crt/host_defines.h").write_text("".join(f"#define {macro}\n" for macro in _COMPILER_MACROS))
    (out / "cuda_runtime_api.h").write_text("#include <driver_types.h>\n#include <library_types.h>\n")
    major, minor = map(int, cuda.split(".")[:2])
    gcc = ["gcc", "-shared", "-fPIC", "-Wno-deprecated-declarations"]
    flags = [f"-DORACLE_CUDA_VERSION={1000 * major + 10 * minor}", *(f"-I{folder}" for folder in (out, *includes))]
    linking = ["-Wl,-soname,libcuda.so.1", "-ldl", "-o", "libcuda.so.1"]
    subprocess.run([*gcc, *flags, *_SOURCES, "generated.c", *linking], cwd=out, check=True)
    # PyTorch opens NVRTC by name. An empty library of that name leads it to the stub.
    linking = ["-Wl,--no-as-needed,--default-symver", "libcuda.so.1", f"-Wl,-soname,libnvrtc.so.{major}"]
    subprocess.run([*gcc, *linking, "-o", "nvrtc.so"], cwd=out, check=True)


def _generate(torch: Path, includes: list[Path]) -> str:
    """One weak definition for each CUDA function that the wheel imports."""
    symbols = subprocess.check_output(["nm", "-D", "-u", *torch.glob("lib/*.so")], text=True)
    names = {word.split("@")[0] for word in symbols.split()}
    headers = [path for folder in includes for path in folder.glob("*.h")]
    headers = [path for path in headers if re.match("cu(dnn|fft|solver|sparse)|nvrtc", path.name)]
    text = "".join(path.read_text(errors="ignore") for path in headers)
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)
    prototypes = dict(re.findall(r"\b(\w*Size\w*|cufft\w*MakePlan\w*)\s*\(([^()]*)\)\s*;", text))
    wanted = sorted(name for name in names if _STUBBED.fullmatch(name) and not _NEEDS_NO_DEVICE.fullmatch(name))
    definitions = (_definition(name, prototypes.get(name, "")) for name in wanted)
    return "#include <stdlib.h>\nextern long oracle_launches;\n" + "".join(definitions)


def _definition(name: str, prototype: str) -> str:
    """A function that reports success, after handing out the handle or the sizes that it is asked for."""
    parameters = [text.strip() for text in prototype.split(",")]
    steps = [f"*({size[1]} *)a{i} = 16;" for i, text in enumerate(parameters) if (size := _SIZE_PARAMETER.match(text))]
    if _GIVES_HANDLE.fullmatch(name) and "cufft" not in name:
        steps = ["*(void **)a0 = calloc(1, 64);"]
    elif _LAUNCHES.fullmatch(name):
        steps.append("oracle_launches++;")
    signature = ", ".join(f"void *a{i}" for i in range(len(parameters)))
    return f"__attribute__((weak)) int {name}({signature}) {{ {' '.join(steps)} return 0; }}\n"
