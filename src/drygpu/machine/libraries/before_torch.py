"""What a process needs while it has not imported torch, and so has had nothing else of drygpu's installed."""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from typing import Any

from drygpu.machine import bootstrap
from drygpu.machine.libraries import missing, nvml_library, stand_ins
from drygpu.protocol import records
from drygpu.settings import Settings


def find_spec(name: str, settings_text: str) -> ModuleSpec | None:
    """Called when Python looks for one of `bootstrap.NEEDED_EARLY`."""
    settings = Settings.from_text(settings_text)
    records.start(settings)
    if name != "pynvml":
        stand_ins.install()
        return stand_ins.Finder.find_spec(name, None)

    def give_library(module: Any) -> None:
        if hasattr(module, "nvmlLib"):
            module.nvmlLib = nvml_library.of(settings)  # `patch` cannot be used, because it imports torch

    bootstrap.when_imported(name, give_library)
    return None


def review_last_error(error: BaseException, settings_text: str) -> None:
    records.start(settings := Settings.from_text(settings_text))
    if settings.gpus:
        with records.guard("looking for missing GPU software behind an error"):
            missing.review(error)
