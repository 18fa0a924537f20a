"""GPU code that is called without torch's dispatcher: CUDA extensions, ctypes libraries and NVRTC.

Without a driver their launches fail, and many do not check for that. So a call that would launch a kernel is refused.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import os
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from drygpu.machine import patch, unsupported
from drygpu.protocol import records

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LEAST_ADDRESS = 1 << 32  # smaller numbers are taken for sizes and flags: allocations lie far above


def has_gpu_code(path: Any) -> bool:
    """Whether this is a 64-bit ELF file with the section in which nvcc keeps its kernels."""
    try:
        with open(path, "rb") as file:
            header = file.read(64)
            if not header.startswith(b"\x7fELF\x02\x01"):
                return False
            table, entry_size, names_entry = struct.unpack_from("<Q10xH2xH", header, 40)
            file.seek(table + entry_size * names_entry + 24)
            start, size = struct.unpack("<QQ", file.read(16))
            file.seek(start)
            return b".nv_fatbin\0" in file.read(min(size, 1 << 24))  # a damaged header must not exhaust the memory
    except (OSError, TypeError, ValueError, struct.error):
        return False


def _may_be_gpu_memory(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cuda
    address = value.value if isinstance(value, ctypes.c_void_p) else value
    return isinstance(address, int) and address >= _LEAST_ADDRESS


def _check_call(name: str, *arguments: Any) -> None:
    """Calls without GPU memory pass: a package asks for its version on import, and may have CPU kernels too."""
    if any(map(_may_be_gpu_memory, tree_leaves(arguments))):
        unsupported.refuse(f"{name}, which is compiled CUDA code")


def _guarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, args, kwargs)
        return function(*args, **kwargs)

    return call


def _guard_members(owner: Any, prefix: str) -> None:
    for name, member in list(vars(owner).items()):
        if isinstance(member, types.BuiltinFunctionType) or type(member).__name__ in ("instancemethod", "nb_func"):
            if not name.startswith("__") or name in ("__init__", "__call__"):
                patch.wrap(owner, name, functools.partial(_guarded, name=f"{prefix}.{name}"))
        elif type(member).__name__ == "pybind11_type" or (
            isinstance(member, types.ModuleType) and member.__name__ == f"{prefix}.{name}"
        ):
            _guard_members(member, f"{prefix}.{name}")


def _guard_extension(module: types.ModuleType, path: str) -> None:
    if not path.startswith(_TORCH) and has_gpu_code(path):
        _guard_members(module, module.__name__)


def _noting_load_failures(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_module(self: Any, spec: Any) -> Any:
        try:
            return create(self, spec)
        except ImportError as error:
            if has_gpu_code(self.path):
                records.write_note(f"The CUDA extension {self.name} does not load on this machine: {error}")
            raise

    return create_module


def _patch_extension_loader() -> None:
    loader = importlib.machinery.ExtensionFileLoader
    patch.wrap(loader, "create_module", _noting_load_failures)
    patch.observe(loader, "exec_module", after=lambda caller, result, self, module: _guard_extension(module, self.path))
    for module in list(sys.modules.values()):
        earlier = vars(module).get("__loader__") if type(module) is types.ModuleType else None
        if isinstance(earlier, loader):
            _guard_extension(module, earlier.path)


def _guard_library(caller: object, result: None, library: Any, *args: Any, **options: Any) -> None:
    if not has_gpu_code(library._name):
        return
    base: Any = library._FuncPtr

    class Guarded(base):
        _flags_, _restype_ = base._flags_, base._restype_

        def __call__(self, *arguments: Any) -> Any:
            _check_call(f"{self.__name__} in {os.path.basename(library._name)}", arguments)
            return super().__call__(*arguments)

    library._FuncPtr = Guarded


def _patch_builder(module: Any) -> None:
    def for_host_code(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def build_or_refuse(name: str, sources: list[str], *args: Any, **options: Any) -> Any:
            if any(map(module._is_cuda_file, sources)):
                unsupported.refuse(f"the CUDA extension {name}")
            return build(name, sources, *args, **options)

        return build_or_refuse

    patch.wrap(module, "_jit_compile", for_host_code)


def _compile_kernel(kernel_source: str, kernel_name: str, *args: Any, **options: Any) -> None:
    unsupported.refuse(f"the NVRTC kernel {kernel_name}")


def _launch_jiterator(code: str, kernel_name: str, *args: Any) -> None:
    unsupported.refuse(f"the jiterator kernel {kernel_name}")


def install() -> None:
    _patch_extension_loader()
    patch.observe(ctypes.CDLL, "__init__", after=_guard_library)
    patch.when_imported("torch.utils.cpp_extension", _patch_builder)
    patch.replace(torch.cuda, _compile_kernel=_compile_kernel)
    patch.add(torch._C, _cuda_jiterator_compile_and_launch_kernel=_launch_jiterator)
