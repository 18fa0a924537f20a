"""Backend "nccl" on virtual GPUs. The launcher imports `wire` from here, so torch is imported only by `install`."""

from __future__ import annotations

from drygpu.settings import Settings


def install(settings: Settings) -> None:
    import torch.distributed

    if torch.distributed.is_available():
        from drygpu.machine.nccl import backend, link, loopback, mirror, stores

        link.configure(settings)
        loopback.install()
        stores.install()
        mirror.install(settings)
        backend.install()
