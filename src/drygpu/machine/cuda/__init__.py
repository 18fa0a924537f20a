"""torch.cuda and its relatives. torch's own Python stays; the compiled functions beneath it are replaced.

Every replacement is a plain Python function, because dynamo hashes the members of `torch._C`.
"""

from __future__ import annotations

from drygpu.machine.cuda import (
    comm,
    devices,
    graphs,
    headroom,
    memory,
    pools,
    profiler,
    sharing,
    storage,
    streams,
    tensor_types,
    toolkit,
    unreplaced,
)
from drygpu.settings import Settings


def install(settings: Settings) -> None:
    unreplaced.install()
    devices.install(settings)
    for part in (streams, memory, storage, tensor_types, comm, graphs, pools, profiler):
        part.install()
    for configured in (toolkit, headroom, sharing):
        configured.install(settings)
