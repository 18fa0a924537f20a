"""What training stacks need beyond devices and operators. Libraries are patched only when they are imported."""

from __future__ import annotations

from drygpu.machine.stacks import binaries, compilers, graphs, headroom, hub, pools, profiler, sharing, triton
from drygpu.settings import Settings


def install(settings: Settings) -> None:
    for part in (binaries, compilers, graphs, hub, pools, profiler, triton):
        part.install()
    headroom.install(settings)
    sharing.install(settings)
