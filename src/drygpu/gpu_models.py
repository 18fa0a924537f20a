"""The GPUs that a virtual GPU can be."""

from __future__ import annotations

from dataclasses import dataclass

GIB = 1 << 30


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
