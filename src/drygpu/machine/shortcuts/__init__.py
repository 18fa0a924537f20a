"""The options that change a program so that one run reaches more of it: --batches, --steps and --keep-going."""

from __future__ import annotations

from drygpu.settings import Settings


def install(settings: Settings) -> None:
    if not (settings.batches or settings.steps or settings.keep_going):
        return
    from drygpu.machine.shortcuts import batches, repairs, steps

    if settings.batches:
        batches.install(settings.batches)
    if settings.steps:
        steps.install(settings.steps)
    if settings.keep_going:
        repairs.install()
