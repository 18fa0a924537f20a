"""Gives this process its virtual GPUs. Importing this module does not import torch."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings

from drygpu import collector
from drygpu.machine.start import build, lifetime
from drygpu.protocol import records
from drygpu.settings import Settings, SetupError

_installed = False


@functools.cache
def before_torch() -> None:
    """Build what is missing, and take the NVIDIA driver's name so that real GPUs are never opened."""
    build.prepare()
    ctypes.CDLL(str(build.no_driver().locate()))


@collector.paused()
def install(settings: Settings) -> None:
    """Switch the devices on, once torch is imported. Whatever can fail is done before torch is changed."""
    global _installed
    if _installed:
        return
    import torch

    if torch.cuda.is_initialized():
        raise SetupError("this process has already used a real GPU. Enable drygpu before the first use of CUDA.")
    before_torch()

    from drygpu.machine import (
        backward,
        compare,
        compat,
        core,
        cuda,
        frames,
        kernels,
        libraries,
        nccl,
        observe,
        optimizer_step,
        routing,
        shapes,
        shortcuts,
    )
    from drygpu.machine.libraries import extensions
    from drygpu.machine.rules import schema

    core.load()
    schema.table()

    _installed = True
    records.start(settings)
    lifetime.watch()
    compat.install()
    hollow_above = settings.hollow_above if settings.shapes_only else 0
    core.native.install(settings.gpus, settings.capacity, settings.model.blas_workspace, hollow_above)
    with warnings.catch_warnings(), torch._C.DisableTorchFunction():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
        core.connect()
        frames.install()
        routing.install()
        kernels.install()
        extensions.install()
        cuda.install(settings)
        shapes.install(settings)
    backward.install()
    optimizer_step.install()
    libraries.install()
    nccl.install(settings)
    observe.install(settings)
    compare.install(settings)  # first, so that a step is written down before --steps ends the run
    shortcuts.install(settings)


def reset() -> None:
    """Forget what one test or cell left behind: a sticky error, the current device and stream."""
    if _installed:
        sys.modules["drygpu.machine.core"].native.reset()
