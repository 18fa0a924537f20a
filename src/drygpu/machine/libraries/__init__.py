"""What other packages need beyond devices and operators. Each is patched only when it is imported.

Importing this package does not import torch, because `stand_ins` and `nvidia_smi` work without it.
"""

from __future__ import annotations


def install() -> None:
    from drygpu.machine.libraries import binaries, hub, inductor, stand_ins, transformers, triton

    for part in (binaries, inductor, hub, stand_ins, transformers, triton):
        part.install()
