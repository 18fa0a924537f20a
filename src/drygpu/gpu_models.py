"""The GPUs that a virtual GPU can be, with the figures that `torch.cuda.get_device_properties` gives for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Multiprocessor(NamedTuple):
    threads: int
    shared_memory: int
    shared_memory_per_block: int  # the most that a kernel can ask for


# By compute capability, from NVIDIA's specifications.
_MULTIPROCESSORS = {
    (7, 0): Multiprocessor(2048, 96 * KIB, 96 * KIB),
    (7, 5): Multiprocessor(1024, 64 * KIB, 64 * KIB),
    (8, 0): Multiprocessor(2048, 164 * KIB, 163 * KIB),
    (8, 6): Multiprocessor(1536, 100 * KIB, 99 * KIB),
    (8, 9): Multiprocessor(1536, 100 * KIB, 99 * KIB),
    (9, 0): Multiprocessor(2048, 228 * KIB, 227 * KIB),
    (10, 0): Multiprocessor(2048, 228 * KIB, 227 * KIB),
}


@dataclass(frozen=True)
class GpuModel:
    name: str
    capability: tuple[int, int]
    memory: int  # what a program can use, which is less than the size on the box
    multiprocessors: int
    l2_cache: int
    clock_mhz: int
    memory_clock_mhz: int
    memory_bus_bits: int

    @property
    def multiprocessor(self) -> Multiprocessor:
        return _MULTIPROCESSORS[self.capability]

    @property
    def blas_workspace(self) -> int:
        """The bytes that cuBLAS keeps after the first matrix product."""
        return 32 * MIB if self.capability >= (9, 0) else 8 * MIB + 128 * KIB


# Each memory size is one that public logs show for that card. It varies by about 1% with the driver and with ECC.
GPU_MODELS = {
    "T4": GpuModel("Tesla T4", (7, 5), 15095 * MIB, 40, 4 * MIB, 1590, 5001, 256),
    "V100": GpuModel("Tesla V100-SXM2-32GB", (7, 0), 32494 * MIB, 80, 6 * MIB, 1530, 877, 4096),
    "A10": GpuModel("NVIDIA A10", (8, 6), 22513 * MIB, 72, 6 * MIB, 1695, 6251, 384),
    "A100": GpuModel("NVIDIA A100-SXM4-40GB", (8, 0), 40514 * MIB, 108, 40 * MIB, 1410, 1215, 5120),
    "A100-80GB": GpuModel("NVIDIA A100-SXM4-80GB", (8, 0), 81152 * MIB, 108, 40 * MIB, 1410, 1593, 5120),
    "L4": GpuModel("NVIDIA L4", (8, 9), 22563 * MIB, 58, 48 * MIB, 2040, 6251, 192),
    "L40S": GpuModel("NVIDIA L40S", (8, 9), 45589 * MIB, 142, 96 * MIB, 2520, 9001, 384),
    "RTX4090": GpuModel("NVIDIA GeForce RTX 4090", (8, 9), 24210 * MIB, 128, 72 * MIB, 2520, 10501, 384),
    "H100": GpuModel("NVIDIA H100 80GB HBM3", (9, 0), 81079 * MIB, 132, 50 * MIB, 1980, 2619, 5120),
    "H200": GpuModel("NVIDIA H200", (9, 0), 143156 * MIB, 132, 60 * MIB, 1980, 3201, 6016),
    "B200": GpuModel("NVIDIA B200", (10, 0), 182631 * MIB, 148, 126 * MIB, 1965, 3996, 7680),
}
