"""The few numbers that stand for a tensor."""

import importlib

import pytest
import torch

from drygpu.machine.compare import sketches
from drygpu.protocol.training import WIDTH, Region


@pytest.mark.parametrize("shape", [(6, 5), (256, WIDTH), (700, WIDTH + 1)])
def test_the_shards_add_up_to_the_whole(shape):
    importlib.reload(sketches)  # as for the first tensor of a process
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    whole = sketches.of(values, Region((0, 0), shape), shape)
    size = (shape[0] // 2, shape[1])
    halves = [sketches.of(values[at : at + size[0]], Region((at, 0), size), shape) for at in (0, size[0])]
    assert any(whole) and list(map(sum, zip(*halves, strict=True))) == pytest.approx(list(whole), abs=1e-3)
