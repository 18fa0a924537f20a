"""What the driver would report about a node's GPUs. Each process writes its use of memory to the run's folder."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from drygpu.settings import Settings

DRIVER_VERSION, CUDA_VERSION = "580.65.06", (13, 0)  # the first driver for the CUDA that torch reports by default


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    bus_id: str  # it agrees with `pci_bus_id` in torch.cuda.get_device_properties
    total: int
    processes: dict[int, int]  # bytes by pid

    @property
    def used(self) -> int:
        return min(sum(self.processes.values()), self.total)


def uuid_of(node: int, index: int) -> str:
    """When CUDA_VISIBLE_DEVICES holds a UUID, the core reads the index back from its first group of digits."""
    return f"GPU-{index:08x}-0000-4000-8000-{node:012x}"


def publish(settings: Settings, reserved: dict[int, int]) -> None:
    """Tell other processes how many bytes this one holds on each physical GPU."""
    if settings.folder is not None:
        path = Path(settings.folder, f"{os.getpid()}.memory-{settings.node}")
        with contextlib.suppress(FileNotFoundError):  # the run is over
            path.with_suffix(".partial").write_text(json.dumps(reserved))
            path.with_suffix(".partial").replace(path)


def gpus(settings: Settings) -> list[Gpu]:
    """All of this node's GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    files = Path(settings.folder).glob(f"*.memory-{settings.node}") if settings.folder else ()
    held = {int(path.stem): json.loads(path.read_text()) for path in files if _is_alive(int(path.stem))}
    return [
        Gpu(
            index,
            settings.model.name,
            uuid_of(settings.node, index),
            f"00000000:{index + 1:02X}:00.0",
            settings.capacity,
            {pid: sizes[str(index)] for pid, sizes in sorted(held.items()) if sizes.get(str(index))},
        )
        for index in range(settings.gpus)
    ]


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # signal 0 only checks that the process exists
    except (ProcessLookupError, PermissionError):
        return False
    return True
