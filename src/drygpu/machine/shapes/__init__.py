"""--shapes-only: large tensors have a shape and no bytes. csrc/shapes.cpp decides for each call whether it computes."""

from __future__ import annotations

from drygpu.settings import Settings


def install(settings: Settings) -> None:
    if not settings.shapes_only:
        return
    from drygpu.machine import values
    from drygpu.machine.shapes import checkpoints, operators, pretrained, reads, safetensors, torchrun

    values.shapes_only = True
    for part in (operators, reads, checkpoints, safetensors, pretrained):
        part.install()
    torchrun.install(settings)
