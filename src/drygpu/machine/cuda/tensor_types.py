"""torch.cuda.FloatTensor and the other legacy tensor types, which the CPU wheel refuses to construct."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from drygpu.machine import patch, unsupported


class _TensorType(type):
    original: Any

    def __call__(cls, *args: Any, **options: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, layout=cls.layout, device="cuda").new(*args, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __repr__(cls) -> str:
        return repr(cls.original)


class _Fields(ctypes.Structure):
    """What follows the type object in torch's PyTensorType."""

    _fields_ = (("dtype", ctypes.c_void_p), ("layout", ctypes.c_void_p), ("is_cuda", ctypes.c_bool))


def _cuda_flag(kind: Any) -> ctypes.c_bool:
    """The type's `is_cuda` field in C++. The CPU wheel refuses to make a type the default while it is true."""
    fields = _Fields.from_address(id(kind) + type.__sizeof__(kind))
    if (fields.dtype, fields.layout) != (id(kind.dtype), id(kind.layout)):
        unsupported.refuse("a CUDA default tensor type on this CPU build", 'Use torch.set_default_device("cuda").')
    return ctypes.c_bool.from_buffer(fields, _Fields.is_cuda.offset)


def install() -> None:
    if torch.version.cuda:
        return
    for module in (torch.cuda, torch.cuda.sparse):
        for name, original in list(vars(module).items()):
            if name.endswith("Tensor") and type(original).__name__ == "tensortype":
                # Tensor.type() reads the whole dotted name from the class.
                members = {"original": original, "__module__": module.__name__, "__qualname__": name}
                patch.replace(module, **{name: _TensorType(f"{module.__name__}.{name}", (), members)})
    patch.wrap(torch._C, "_set_default_tensor_type", _accepting_cuda_types)


def _accepting_cuda_types(set_default: Callable[[Any], None]) -> Callable[[Any], None]:
    def set_default_tensor_type(kind: Any) -> None:
        if not isinstance(kind, _TensorType):
            return set_default(kind)
        flag = _cuda_flag(kind.original)
        flag.value = False
        try:
            return set_default(kind.original)
        finally:
            flag.value = True

    return set_default_tensor_type
