"""What other packages need beyond devices and operators. Each is patched only when it is imported."""

from __future__ import annotations

from drygpu.machine.libraries import binaries, hub, inductor, triton


def install() -> None:
    for part in (binaries, inductor, hub, triton):
        part.install()
