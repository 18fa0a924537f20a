"""Backend "nccl" on virtual GPUs. Its modules are imported late, because a wheel may lack torch.distributed."""

from __future__ import annotations

from drygpu.settings import Settings


def install(settings: Settings) -> None:
    import torch.distributed

    if torch.distributed.is_available():
        from drygpu.machine.nccl import backend, link, loopback, mirror, stores

        link.configure(settings)
        loopback.install()
        stores.install()
        mirror.install()
        backend.install()
