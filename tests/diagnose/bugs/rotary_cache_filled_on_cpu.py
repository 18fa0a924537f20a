# kind: factory-without-device
import functools

import torch
from torch import nn


@functools.lru_cache(maxsize=8)
def angles(length, width):
    steps = torch.arange(length)[:, None]  # cause
    rates = torch.logspace(0, -3, width)  # cause
    return (steps * rates).cos()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(4, 4)

    def forward(self, x):
        return self.q(x) * angles(*x.shape[1:])


nn.Sequential(Block(), Block()).cuda()(torch.randn(2, 3, 4).cuda())
