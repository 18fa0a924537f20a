"""GPU memory that CUDA and NCCL take outside PyTorch's allocator. The sizes are round estimates, not measurements."""

from __future__ import annotations

import collections

from drygpu.gpu_models import GIB, MIB
from drygpu.machine import core
from drygpu.settings import MAX_GPUS, Settings

CONTEXT, COMMUNICATOR = 512 * MIB, 256 * MIB
_SMALLEST_GPU = 4 * GIB  # a smaller `--memory` is a test's limit and not a real card, so nothing is taken from it

_communicators: collections.Counter[int] = collections.Counter()
_most: collections.Counter[int] = collections.Counter()
_applies = False


def install(settings: Settings) -> None:
    global _applies
    _applies = settings.capacity >= _SMALLEST_GPU
    for device in range(MAX_GPUS):
        count_communicators(device, 0)


def highest(device: int) -> int:
    """The most bytes that were set aside on this GPU at one time."""
    return _size(_most[device])


def _size(communicators: int) -> int:
    return (CONTEXT + COMMUNICATOR * communicators) * _applies


def count_communicators(device: int, more: int) -> None:
    _communicators[device] += more
    _most[device] = max(_most[device], _communicators[device])
    core.native.set_allowance(device, _size(_communicators[device]))
