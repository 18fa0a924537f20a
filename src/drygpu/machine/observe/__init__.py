"""Evidence for the diagnosis: a few cheap notes while the program runs, and a snapshot when it fails.

Nothing here reasons about causes (that is `drygpu.diagnose`), keeps a tensor or a frame alive, or stores anything
on the program's own objects, so pickling, `deepcopy` and TorchScript see what they always see.
"""

from __future__ import annotations

import torch.distributed

from drygpu.machine.observe import (
    checkpoints,
    data_parallel,
    endings,
    functions,
    modules,
    operators,
    optimizers,
    overflows,
    peaks,
    progress,
    races,
    switches,
)
from drygpu.machine.observe.endings import record_failure
from drygpu.settings import Settings

__all__ = ["forget", "install", "record_failure"]


def install(settings: Settings) -> None:
    for part in (
        switches,
        races,
        modules,
        data_parallel,
        optimizers,
        checkpoints,
        operators,
        overflows,
        endings,
        functions,
        progress,
    ):
        part.install()
    peaks.install(settings)
    if torch.distributed.is_available():
        from drygpu.machine.observe import layouts, rank_devices

        layouts.install()
        rank_devices.install()


def forget() -> None:
    """Start afresh for the next test or notebook cell."""
    operators.forget()
    endings.forget()
