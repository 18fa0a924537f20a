"""Each GPU's peak against its capacity, for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from drygpu.findings import GpuMemory, Holding, Report, Role

# In the order of the bar. Each has its own character, so that the bar can be read without colour.
_ROLES: dict[Role, tuple[str, str]] = {
    "weights": ("W", "weights"),
    "gradients": ("G", "gradients"),
    "optimizer": ("O", "optimizer state"),
    "activations": ("A", "activations"),
    "communication": ("C", "communication"),
}
_WIDTH = 50  # of a bar, so that one character is 2% of the GPU
_MOST_GPUS, _MOST_LINES = 8, 4  # these keep the section on one screen; --report has the rest
_NOTABLE = 1 / 4  # of the capacity. A job that takes less was probably shrunk for the run, so its peak is not shown


class Piece(NamedTuple):
    kind: str  # a role, "cached" or "allowance"
    mark: str
    words: str
    bytes: int


def pieces(gpu: GpuMemory) -> list[Piece]:
    """What the GPU held at its peak."""
    return [
        *(Piece(role, mark, words, gpu.roles[role]) for role, (mark, words) in _ROLES.items()),
        Piece("cached", "-", "cached", gpu.reserved - gpu.allocated),
        Piece("allowance", "=", "allowed for CUDA and NCCL", gpu.allowance),
    ]


def size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} B"


def name(gpu: GpuMemory) -> str:
    return f"GPU {gpu.gpu}" if gpu.rank is None else f"rank {gpu.rank}, GPU {gpu.gpu}"


def headline(gpu: GpuMemory) -> str:
    return f"{size(gpu.allocated)} allocated, {size(gpu.reserved)} reserved, of {size(gpu.capacity)}"


def place(holding: Holding, name_of: Callable[[str], str] = str) -> str:
    return f"{name_of(holding.file)}:{holding.line}" if holding.file else "backward passes and libraries"


def render(report: Report, paint: Callable[[str, str], str], name_of: Callable[[str], str]) -> list[str]:
    """Nothing, unless memory matters in this run."""
    if not report.memory:
        return []
    fullest = max(report.memory, key=lambda gpu: gpu.allocated)
    if not report.shapes_only and fullest.reserved < fullest.capacity * _NOTABLE:
        return []
    shown = _fullest_in_order(report.memory)
    width = max(len(name(gpu)) for gpu in shown)
    lines = [paint("peak memory:", "strong")]
    lines += [f"  {name(gpu):<{width}}  [{_bar(gpu, paint)}]  {headline(gpu)}" for gpu in shown]
    if len(shown) < len(report.memory):
        lines.append(f"  and {len(report.memory) - len(shown)} more GPUs, which --report lists")
    lines.append(f"  at the peak of {name(fullest)}:")
    lines += [
        f"    {paint(mark, kind)} {size(count):>10}  {words}" for kind, mark, words, count in pieces(fullest) if count
    ]
    lines.append("  by the line that allocated it:")
    return lines + [f"      {size(each.bytes):>10}  {place(each, name_of)}" for each in fullest.lines[:_MOST_LINES]]


def _fullest_in_order(gpus: Sequence[GpuMemory]) -> list[GpuMemory]:
    fullest = sorted(gpus, key=lambda gpu: -gpu.allocated)[:_MOST_GPUS]
    return [gpu for gpu in gpus if gpu in fullest]


def _bar(gpu: GpuMemory, paint: Callable[[str, str], str]) -> str:
    bar, total, drawn = "", 0, 0
    for kind, mark, _, count in pieces(gpu):
        total += count
        cells = min(round(_WIDTH * total / gpu.capacity), _WIDTH) - drawn
        bar += paint(mark * cells, kind) if cells else ""
        drawn += cells
    return bar + " " * (_WIDTH - drawn)
