"""torch.cuda.FloatTensor and its kin, which the CPU wheel refuses to construct."""

from __future__ import annotations

from typing import Any

import torch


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


def install() -> None:
    if torch.version.cuda:
        return
    for module in (torch.cuda, torch.cuda.sparse):
        for name, original in list(vars(module).items()):
            if name.endswith("Tensor") and type(original).__name__ == "tensortype":
                # Tensor.type() reads the whole dotted name from the class.
                setattr(module, name, _TensorType(f"{module.__name__}.{name}", (), {"original": original}))
    set_default = torch._C._set_default_tensor_type

    def set_default_tensor_type(kind: Any) -> None:
        if isinstance(kind, _TensorType):
            torch.set_default_dtype(kind.dtype)
            torch.set_default_device("cuda")
        else:
            set_default(kind)
            torch.set_default_device(None)

    torch._C._set_default_tensor_type = set_default_tensor_type
