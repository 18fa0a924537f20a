"""safetensors without the bytes of large tensors.

A file with made-up values has a header that the library refuses, and a checkpoint of torch's follows it.
"""

from __future__ import annotations

import functools
import io
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from drygpu.machine import patch, values
from drygpu.machine.shapes import checkpoints
from drygpu.protocol.shapes import Values

# The library's error quotes a dtype that it does not know, so this text reaches whoever opens the file.
_NOTICE = {"dtype": "this file holds made-up values, and loads only under drygpu's --shapes-only"}
_HEADER = json.dumps({"weights": _NOTICE | {"shape": [0], "data_offsets": [0, 0]}}).encode()
MARK = len(_HEADER).to_bytes(8, "little") + _HEADER

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FLOATS |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_WHOLE = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_DTYPES = _FLOATS | _WHOLE | {"BOOL": torch.bool}


def install() -> None:
    patch.when_imported("safetensors", lambda module: patch.wrap(module, "safe_open", _opening))
    patch.when_imported("safetensors.torch", _patch_functions)


def _patch_functions(module: Any) -> None:
    import safetensors

    patch.replace(module, safe_open=safetensors.safe_open)
    patch.wrap(module, "save", _saving)
    patch.wrap(module, "save_file", _saving_file)
    patch.wrap(module, "load", _loading)


def _packed(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> bytes:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"You are trying to save a non contiguous tensor: `{name}` which is not allowed.")
    archive = io.BytesIO()
    torch.save(({name: tensor.detach().cpu() for name, tensor in tensors.items()}, metadata), archive)
    return MARK + archive.getvalue()


def _unpacked(data: bytes) -> tuple[dict[str, torch.Tensor], dict[str, str] | None]:
    return torch.load(io.BytesIO(data[len(MARK) :]), weights_only=True)


def _are_made_up(tensors: object) -> bool:
    """False for anything but a dict of tensors, so that the library refuses it in its own words."""
    if not isinstance(tensors, dict) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
        return False
    return bool(values.of(*tensors.values()))


def _saving(original: Callable[..., bytes]) -> Callable[..., bytes]:
    @functools.wraps(original)
    def save(tensors: Any, metadata: Any = None) -> bytes:
        return _packed(tensors, metadata) if _are_made_up(tensors) else original(tensors, metadata)

    return save


def _saving_file(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def save_file(tensors: Any, filename: Any, metadata: Any = None, **named: Any) -> None:
        if not _are_made_up(tensors):
            original(tensors, filename, metadata, **named)
        elif checkpoints.may_write(filename):
            data = _packed(tensors, metadata)
            with open(filename, "wb") as file:
                file.write(data)

    return save_file


def _loading(original: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    @functools.wraps(original)
    def load(data: bytes) -> Any:
        return _unpacked(data)[0] if data.startswith(MARK) else original(data)

    return load


def _opening(original: Callable[..., Any]) -> Callable[..., Any]:
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **named: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch") or not os.path.isfile(filename):
            return original(filename, framework, device, **named)
        with open(filename, "rb") as file:
            if file.read(len(MARK)) == MARK:
                return _Opened(*_unpacked(MARK + file.read()), device)
        with original(filename, framework, "cpu", **named) as real:
            names = real.offset_keys() if hasattr(real, "offset_keys") else real.keys()
            return _Opened({name: _unless_large(real, name) for name in names}, real.metadata(), device)

    return safe_open


def _unless_large(file: Any, name: str) -> torch.Tensor:
    described = file.get_slice(name)
    if dtype := _DTYPES.get(described.get_dtype()):
        blank = torch.empty(described.get_shape(), dtype=dtype, device="cpu")
        if values.of(blank) == Values.HOLLOW:
            return blank
    return file.get_tensor(name)


class _Opened:
    """Stands in for the object that `safe_open` returns."""

    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None, device: Any) -> None:
        self._tensors, self._metadata, self._device = tensors, metadata, device

    def __enter__(self) -> _Opened:
        return self

    def __exit__(self, *_: object) -> None:
        """The file is closed already."""

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def offset_keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        return self._metadata

    def get_slice(self, name: str) -> _Slice:
        if name not in self._tensors:
            from safetensors import SafetensorError

            raise SafetensorError(f"File does not contain tensor {name}")
        return _Slice(self._tensors[name], self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._tensors}


class _Slice:
    def __init__(self, tensor: torch.Tensor, device: Any) -> None:
        self._tensor, self._device = tensor, device

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return next(name for name, dtype in _DTYPES.items() if dtype == self._tensor.dtype)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index].to(self._device, copy=True)
