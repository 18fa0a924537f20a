"""Supplies packages that only a machine with a GPU can build. This module does not import torch until one is loaded.

A stand-in appears when the user's own code imports the package or asks whether it exists, when `--with` names it, or
when the real one is installed with its GPU code. A library that merely probes for it finds it absent, and takes the
path that it would take on this machine without drygpu.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from drygpu import usercode
from drygpu.protocol import records
from drygpu.settings import Settings


@dataclass(frozen=True)
class _Package:
    version: str  # as the real package reports it
    extension: str  # the real package's compiled module
    modules: dict[str, str | None]  # each module's name, and the module here whose `__all__` fills it


_PACKAGES = {
    "apex": _Package(
        "0.1",
        "amp_C",
        {
            "apex": None,
            "apex.amp": "apex.amp",
            "apex.fp16_utils": "apex.utilities",
            "apex.multi_tensor_apply": "apex.utilities",
            "apex.normalization": "apex.normalization",
            "apex.normalization.fused_layer_norm": "apex.normalization",
            "apex.optimizers": "apex.optimizers",
            "apex.parallel": "apex.parallel",
            "apex.parallel.distributed": "apex.parallel",
        },
    ),
    "flash_attn": _Package(
        "2.8.4",
        "flash_attn_2_cuda",
        {
            "flash_attn": "flash_attn.interface",
            "flash_attn.flash_attn_interface": "flash_attn.interface",
            "flash_attn.bert_padding": "flash_attn.padding",
        },
    ),
}

_asked_for: set[str] = set()


def install() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)


def supplies(module: object) -> bool:
    """Whether the loaded module of this name is a stand-in."""
    return isinstance(module, str) and getattr(sys.modules.get(module), "__loader__", None) is Finder


def ask_for(name: str) -> None:
    """From now on, libraries find this stand-in too."""
    _asked_for.add(name)


def _is_asked_for(name: str) -> bool:
    settings = Settings.from_environment()
    return name in _asked_for or (settings is not None and name in settings.stand_ins.split())


def _user_is_asking() -> bool:
    for frame in usercode.frames_from(sys._getframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib", "drygpu.machine")):
            return usercode.is_user_file(frame.f_code.co_filename)
    return False


def installed(name: str) -> ModuleSpec | None:
    """The real package, or something else of that name. A bare folder, such as a clone of its source, is neither."""
    others = (finder for finder in sys.meta_path if not str(finder.__module__).startswith("drygpu."))
    specs = (finder.find_spec(name, None) for finder in others if hasattr(finder, "find_spec"))
    return next((spec for spec in specs if spec is not None and spec.origin), None)


class Finder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if (package := _PACKAGES.get(top)) is None or name not in package.modules:
            return None
        if name != top:
            if not supplies(top):
                return None
            real = PathFinder.find_spec(name, path)
        elif real := installed(name):
            if not installed(package.extension):
                return None
        elif _user_is_asking():
            ask_for(name)
        elif not _is_asked_for(name):
            return None
        # Modules that the stand-in lacks are looked for in the real package's folders.
        folders = list((real and real.submodule_search_locations) or [])
        spec = ModuleSpec(name, cls, origin=__file__, is_package=True)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = folders, True
        return spec

    @classmethod
    def create_module(cls, spec: ModuleSpec) -> None:
        """Python makes an ordinary module."""

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        importlib.import_module("torch")  # which sets up the devices and the records
        top = module.__name__.partition(".")[0]
        package = _PACKAGES[top]
        if source := package.modules[module.__name__]:
            filling = importlib.import_module(f"{__package__}.{source}")
            vars(module).update({name: getattr(filling, name) for name in filling.__all__})
        records.write_note(f"{top} was drygpu's stand-in, which computes in plain PyTorch.")
        if module.__name__ == top:
            vars(module).update(__version__=package.version, __getattr__=lambda name: _submodule(top, name))

    @classmethod
    def find_distributions(cls, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for name in _PACKAGES:
            is_named = wanted is not None and wanted.lower().replace("-", "_") == name
            is_visible = (wanted is None or is_named) and (_is_asked_for(name) or (is_named and _user_is_asking()))
            if is_visible and not installed(name):
                yield _Distribution(name)


def _submodule(top: str, name: str) -> ModuleType:
    """The real packages import their parts, so that `apex.amp` works after `import apex`."""
    if f"{top}.{name}" not in _PACKAGES[top].modules:
        raise AttributeError(f"module {top!r} has no attribute {name!r}")
    return importlib.import_module(f"{top}.{name}")


class _Distribution(importlib.metadata.Distribution):
    """What pip would have recorded. Libraries read the version from it."""

    def __init__(self, name: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {_PACKAGES[name].version}\n"
        self._files = {"METADATA": metadata, "top_level.txt": f"{name}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path
