"""torch.cuda and its relatives. torch's own Python stays; the compiled functions beneath it are replaced."""

from __future__ import annotations

from drygpu.machine.cuda import (
    allocator_settings,
    allowance,
    comm,
    compiled,
    devices,
    graphs,
    memory,
    memory_history,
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
    for part in (streams, storage, tensor_types, comm, graphs, pools, profiler, memory_history, allocator_settings):
        part.install()
    for configured in (allowance, memory, toolkit, sharing):
        configured.install(settings)
