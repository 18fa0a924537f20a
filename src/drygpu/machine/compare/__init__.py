"""The part of `drygpu compare` inside the program: it makes the runs alike, and writes down each step."""

from __future__ import annotations

from drygpu.settings import Settings


def install(settings: Settings) -> None:
    if settings.trace is None:
        return
    from drygpu.machine.compare import batches, clues, metrics, noise, outputs, samples, start, steps, trace

    trace.begin(settings.trace)
    for part in (noise, batches, start, samples, steps, clues, metrics, outputs):
        part.install()
