"""Which torch is installed, and every difference between its releases that Python meets. csrc/compat.h has the core's.

Importing this module does not import torch.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from drygpu.settings import SetupError

OLDEST, NEWEST_TESTED = (2, 6), (2, 16)

# What the supported releases do differently, and the first that does it.
ADDCMUL_TAKES_A_CPU_SCALAR = (2, 7)
MISSING_DTYPE_IS_NOT_IMPLEMENTED = (2, 8)  # and no plain RuntimeError
CUBLAS_NEEDS_NO_WORKSPACE_SETTING = (2, 10)  # to be deterministic
ATTENTION_FUSES_THREE_DIMENSIONS = (2, 14)
PREMUL_SUM_WANTS_A_BFLOAT16_FACTOR = (2, 14)
CONVOLUTION_CHECKS_DEVICES_FIRST = (2, 16)

# Features that `has` finds by a name beneath `torch`, which works for a pre-release build too.
ACCELERATOR_GRAPHS = "accelerator.graphs"  # since 2.12
BACKENDS_AS_PLUGINS = "distributed.distributed_c10d._create_nccl_process_group"  # since 2.14, the built-in ones too
REDUCE_OP_UNBOXING = "distributed.ReduceOp.unbox"

# Names that only some releases have, by the first and the last minor release. None is "still there".
_Names = dict[tuple[int, int | None], str]
_CUDA_WHEELS_NAMES: _Names = {  # in torch._C
    (6, 7): "_cuda_endAllocateCurrentStreamToPool _MemPoolContext",
    (6, 9): """_cuda_cudaCachingAllocator_set_allocator_settings _cuda_tunableop_write_file
        _cuda_tunableop_write_file_on_exit""",
    (6, 11): "_cuda_lock_mutex _cuda_unlock_mutex",
    (7, None): """_cuda_getStreamFromExternal _cuda_hostMemoryStats _cuda_resetAccumulatedHostMemoryStats
        _cuda_resetPeakHostMemoryStats _cuda_tunableop_get_rotating_buffer_size
        _cuda_tunableop_set_rotating_buffer_size""",
    (8, None): "_StaticCudaLauncher _cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool",
    (10, 10): "_cuda_busy_wait_for_flag _cuda_clear_flag",
    (10, 13): "_CUDAGreenContext",
    (10, None): "_cuda_getMemoryMetadata _cuda_setMemoryMetadata _cuda_tunableop_set_numerical_check_tolerances",
    (11, None): "_cuda_getHipblasltVersion",
    (12, 13): "_WorkqueueScope",
    (12, None): """_clear_storage_data_ptr_access_error_msg _cuda_allocationTraceback
        _cuda_cudaCachingAllocator_is_enabled""",
    (13, None): """_FastCudaLauncher _cuda_getCurrentSolverHandle _cuda_getCublasLtWorkspaceSize
        _cuda_getCublasWorkspaceSize _cuda_resetCublasLtWorkspaceSize _cuda_resetCublasWorkspaceSize
        _cuda_setCublasLtWorkspaceSize _cuda_setCublasWorkspaceSize""",
    (14, None): """_cuda_annotateMemory _cuda_memoryMetadataSupported _cudnn_clear_dropout_state _has_gds
        _cuda_tunableop_get_cublaslt_requested_algo_count _cuda_tunableop_set_cublaslt_requested_algo_count""",
    (15, None): """_cuda_tunableop_clear_all _cuda_tunableop_pop_dynamic_dims_mask
        _cuda_tunableop_push_dynamic_dims_mask _cuda_tunableop_wildcard_fallback_enable
        _cuda_tunableop_wildcard_fallback_is_enabled""",
    (16, None): """_HostMemPool _cuda_createPythonAllocator _cuda_restoreExpandableSegment _gds_load_storage_async
        _gds_save_storage_async _host_beginAllocateCurrentThreadToPool _host_endAllocateCurrentThreadToPool""",
}
_OTHER_NAMES: _Names = {  # only those that drygpu patches
    (8, None): "_compile_kernel",
    (10, None): "_accelerator_getMemoryInfo _accelerator_setAllocatorSettings _create_shrunk_process_group",
    (11, None): "_accelerator_graph_capture_health_check",
    (12, None): "_acceleratorGraph _accelerator_emptyHostCache",
    (15, None): "_FR_SELF_RECORDING_BACKENDS",
    (16, None): "HostMemPool",
}


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    @property
    def is_pre_release(self) -> bool:
        """Such a build, as `2.13.0a0+gitabc` or a nightly, has only some of its release's changes."""
        return not re.fullmatch(r"[\d.]+(\.post\d+)?", self.version.partition("+")[0])

    @property
    def abi_flags(self) -> tuple[str, ...]:
        """Some wheels of 2.6 were built for the C++ library's old ABI, and the core must be too."""
        config = self.folder / "share/cmake/Torch/TorchConfig.cmake"
        flag = "-D_GLIBCXX_USE_CXX11_ABI=0"
        return (flag,) if config.is_file() and flag in config.read_text(encoding="utf-8") else ()


@functools.cache
def find_torch() -> Torch:
    """This interpreter's torch. A release newer than those tested is tried, and refused if the core does not build."""
    if sys.platform not in ("linux", "darwin"):
        raise SetupError("virtual GPUs need Linux or macOS. On Windows, run drygpu inside WSL2.")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SetupError(f"PyTorch is not installed for {sys.executable}. Install it there: pip install torch")
    folder = Path(spec.origin).parent
    try:
        text = (folder / "version.py").read_text(encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{folder} is imported as torch but is not PyTorch. Rename or reinstall it.") from error
    fields = dict(re.findall(r"^(\w+)[^=\n]*= *['\"](.*)['\"]", text, re.MULTILINE))
    torch = Torch(folder, fields.get("__version__", "0"), fields.get("git_version", ""))
    if torch.release < OLDEST:
        raise SetupError(
            f"torch {torch.version} is too old: virtual GPUs need {supported()}. "
            "Upgrade torch; `drygpu check` and the library work as they are."
        )
    if fields.get("hip"):
        raise SetupError(f"torch {torch.version} is a ROCm build. Install a CPU or CUDA build of torch.")
    return torch


def since(release: tuple[int, ...]) -> bool:
    return find_torch().release >= release


def has(feature: str) -> bool:
    found: object = sys.modules["torch"]
    for name in feature.split("."):
        found = getattr(found, name, None)
    return found is not None


def supported() -> str:
    return "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)


def _in_this_release(names: _Names) -> dict[str, bool]:
    minor = find_torch().release[1]
    return {name: first <= minor <= (last or minor) for (first, last), row in names.items() for name in row.split()}


def cuda_wheel_names() -> list[str]:
    """The members of this release's torch._C that only a CUDA wheel has, and not that of every release."""
    return [name for name, present in _in_this_release(_CUDA_WHEELS_NAMES).items() if present]


def lacks(owner: Any, name: str) -> bool:
    """Whether a name is missing because this release does not have it. Then there is nothing to patch."""
    if hasattr(owner, name):
        return False
    expected = (_in_this_release(_CUDA_WHEELS_NAMES) | _in_this_release(_OTHER_NAMES)).get(name)
    return expected is not None and (not expected or find_torch().is_pre_release)


def references_from_torch() -> int:
    """What a tensor's Python object gains in `sys.getrefcount` while torch's C++ holds the tensor too."""
    return int(since((2, 11)) or (since((2, 10)) and not find_torch().is_pre_release))


def cuda_error(text: str) -> RuntimeError:
    """An error of the CUDA runtime's. It has a class of its own from 2.8 on."""
    return getattr(sys.modules["torch"], "AcceleratorError", RuntimeError)(f"CUDA error: {text}")


def can_derive_backend() -> bool:
    """Whether a Python class can derive from torch.distributed's C++ Backend, as it can from 2.14 on."""
    return "rank" in (sys.modules["torch"]._C._distributed_c10d.Backend.__init__.__doc__ or "")


def no_backend_error() -> Any:
    """What a healthy backend's `get_error` returns. The oldest releases have no class for it."""
    bindings = sys.modules["torch"]._C._distributed_c10d
    errors: Any = getattr(bindings, "ErrorType", None) or enum.IntEnum("_ErrorType", {"SUCCESS": 0})
    return errors.SUCCESS


def skip_compilation(code: CodeType, and_its_calls: bool) -> None:
    """Keep torch.compile's frame hook off this code."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # 2.7
        actions = frames._FrameAction
        inner = actions.SKIP if and_its_calls else actions.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, inner))
    else:
        frames.skip_code(code)


def install() -> None:
    """Make releases before 2.9 work in the ways that the rest of `machine` relies on."""
    import torch

    from drygpu.machine import patch

    if not since((2, 8)):
        for module in (torch.cuda, torch.cuda.memory):
            patch.replace(module, MemPoolContext=contextlib.nullcontext)
    if not since((2, 7)):
        patch.replace(torch, Generator=_generator_class(torch))
    if not torch.distributed.is_available():
        return
    c10d, group = torch.distributed.distributed_c10d, torch.distributed.ProcessGroup
    if not since((2, 8)) or (find_torch().is_pre_release and not since((2, 9))):
        patch.wrap(torch.distributed.TCPStore, "__init__", _without_libuv)
    if not hasattr(group, "split_group"):  # 2.9
        patch.add(torch.distributed.Work, block_current_stream=torch.distributed.Work.wait)
        patch.add(group, split_group=None)
        for module in (torch.distributed, c10d, torch.distributed.device_mesh):
            patch.replace(module, split_group=_split_group)
    if not hasattr(group, "shutdown"):  # 2.7
        patch.add(group, shutdown=lambda self: None, abort=lambda self: None)
        patch.replace(c10d, _shutdown_backend=lambda pg: pg.shutdown(), _abort_backend=lambda pg: pg.abort())


def _without_libuv(create: Any) -> Any:
    """drygpu gives the store's server a socket on the loopback. Before 2.8 only the older server takes one."""

    @functools.wraps(create)
    def create_store(*arguments: Any, **named: Any) -> None:
        create(*arguments, **named | ({} if named.get("master_listen_fd") is None else {"use_libuv": False}))

    return create_store


def _generator_class(torch: Any) -> type:
    """In 2.6 a Generator for a GPU is made by the driver, and not through the hooks that the core replaces."""
    plain = torch._C.Generator

    class Kind(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, plain)

        def __call__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type != "cuda":
                return plain(device)
            index = torch.cuda._utils._get_device_index(device, optional=True)
            torch.cuda.init()
            return torch.cuda.default_generators[index].clone_state().manual_seed(plain().initial_seed())

    return Kind("Generator", (plain,), {"__module__": "torch"})


def _split_group(
    parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, pg_options: Any = None, group_desc: Any = None
) -> Any:
    """Before 2.9 this builds its NCCL backend by hand. Splitting the world is the same as making each part in turn."""
    from drygpu.machine import unsupported

    dist = sys.modules["torch.distributed"]
    if not dist.group.WORLD.bound_device_id:
        raise RuntimeError("No device associated with the default pg, not safe to split any process groups")
    if parent_pg not in (None, dist.group.WORLD):
        unsupported.refuse("split_group of a subgroup before torch 2.9", "Use new_group, or a later torch.")
    parts = [dist.new_group(ranks, timeout, pg_options=pg_options, group_desc=group_desc) for ranks in split_ranks]
    return next((part for part in parts if part is not dist.GroupMember.NON_GROUP_MEMBER), None)
