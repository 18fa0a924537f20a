"""torch.cuda and its relatives. torch's own Python stays; the compiled functions beneath it are replaced.

Every replacement is a plain Python function, because dynamo hashes the members of `torch._C`.
"""

from __future__ import annotations

from drygpu.machine.runtime import comm, devices, leftovers, legacy, libraries, memory, storage, streams
from drygpu.settings import Settings


def install(settings: Settings) -> None:
    leftovers.install()
    devices.install(settings)
    for part in (streams, memory, storage, legacy, comm):
        part.install()
    libraries.install(settings)
