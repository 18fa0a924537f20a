# kind: factory-without-device

import torch
from torch import nn


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = None

    def forward(self, x):
        if self.memory is None:
            self.memory = torch.zeros(x.shape)  # cause
        self.memory = 0.9 * self.memory + x
        return self.memory


nn.Sequential(nn.Linear(3, 3), Leaky()).cuda()(torch.randn(2, 3).cuda())
