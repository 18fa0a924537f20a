"""torch.cuda and its relatives. torch's own Python stays; the compiled functions beneath it are replaced."""

from __future__ import annotations

from drygpu.machine.cuda import (
    comm,
    compiled,
    devices,
    graphs,
    memory,
    pools,
    profiler,
    sharing,
    storage,
    streams,
    tensor_types,
    toolkit,
)
from drygpu.settings import Settings


def install(settings: Settings) -> None:
    compiled.install()
    devices.install(settings)
    for part in (streams, storage, tensor_types, comm, graphs, pools, profiler):
        part.install()
    for configured in (memory, toolkit, sharing):
        configured.install(settings)
