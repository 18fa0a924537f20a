"""The virtual machine's shape, carried to every process below the launcher in one environment variable."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "DRYGPU_SETTINGS"
MAX_GPUS = 64
GIB = 1 << 30


class SetupError(RuntimeError):
    """drygpu itself cannot work here. The message says what to do."""


@dataclass(frozen=True)
class GpuModel:
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int

    @property
    def blas_workspace(self) -> int:
        """The bytes that cuBLAS keeps after the first matrix product."""
        return 32 << 20 if self.capability >= (9, 0) else (8 << 20) + (128 << 10)


GPU_MODELS = {
    "T4": GpuModel("Tesla T4", (7, 5), 15 * GIB, 40),
    "V100": GpuModel("Tesla V100-SXM2-32GB", (7, 0), 32 * GIB, 80),
    "A10": GpuModel("NVIDIA A10", (8, 6), 22 * GIB, 72),
    "A100": GpuModel("NVIDIA A100-SXM4-40GB", (8, 0), 40 * GIB, 108),
    "L4": GpuModel("NVIDIA L4", (8, 9), 22 * GIB, 58),
    "H100": GpuModel("NVIDIA H100 80GB HBM3", (9, 0), 80 * GIB, 132),
}


@dataclass(frozen=True)
class Settings:
    gpus: int = 2  # on each node, before CUDA_VISIBLE_DEVICES narrows them
    gpu_model: str = "A100"
    memory: int | None = None  # bytes on each GPU; None for the model's own
    folder: str | None = None  # private to this run: the records and the arbiter's socket
    node: int = 0
    nodes: int = 1

    @property
    def model(self) -> GpuModel:
        return GPU_MODELS[self.gpu_model]

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Settings | None:
        """The settings of the run that this process belongs to, if any."""
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None
