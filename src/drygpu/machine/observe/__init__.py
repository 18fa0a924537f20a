"""Evidence for the diagnosis: a few cheap notes while the program runs, and a snapshot when it fails.

Nothing here reasons about causes (that is `drygpu.diagnose`), keeps a tensor or a frame alive, or stores anything
on the program's own objects, so pickling, `deepcopy` and TorchScript see what they always see.
"""

from __future__ import annotations

from drygpu.machine.observe import checkpoints, data_parallel, endings, modules, notes, operators, optimizers
from drygpu.machine.observe.endings import record_failure
from drygpu.settings import Settings

__all__ = ["forget", "install", "record_failure"]

_installed = False


def install(settings: Settings) -> None:
    global _installed
    if not _installed:
        _installed = True
        for part in (modules, data_parallel, optimizers, checkpoints, operators, endings):
            part.install()


def forget() -> None:
    """Start afresh for the next test or notebook cell."""
    operators.forget()
    endings.forget()
    notes.forget()
