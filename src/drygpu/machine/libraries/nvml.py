"""Keeps NVML and nvidia-smi informed of the GPU memory that this process holds."""

from __future__ import annotations

import os
import subprocess
import time
from typing import Any

import torch

from drygpu.machine import core, patch
from drygpu.machine.libraries import gpu_status, nvml_library
from drygpu.protocol import records
from drygpu.settings import Settings

_PUBLISH_EVERY = 0.5  # seconds: often enough for a monitor, and rare enough to cost nothing


class _Publisher:
    """Publishes this process's memory when it waits for a GPU, and before it starts what may be nvidia-smi."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._next, self._published = settings, 0.0, dict[int, int]()

    def now(self, *unused: Any, **more: Any) -> None:
        if torch.cuda.is_initialized():
            used = filter(core.native.is_used, range(core.device_count()))
            reserved = {core.physical_index(index): torch.cuda.memory_reserved(index) for index in used}
            if reserved != self._published:
                gpu_status.publish(self._settings, reserved)
                self._published = reserved

    def sometimes(self, device: int) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + _PUBLISH_EVERY
            with records.guard("publishing the memory in use for nvidia-smi"):
                self.now()


def install() -> None:
    if (settings := Settings.from_environment()) is None:
        return
    publisher = _Publisher(settings)
    nvml_library.before_answering.append(publisher.now)
    core.on_synchronize(publisher.sometimes)
    patch.observe(subprocess.Popen, "__init__", before=publisher.now)
    patch.observe(os, "system", before=publisher.now)

    def patch_pynvml(module: Any) -> None:
        if hasattr(module, "nvmlLib"):  # pynvml loads the real library only while this is None
            patch.replace(module, nvmlLib=nvml_library.of(settings))

    patch.when_imported("pynvml", patch_pynvml)
