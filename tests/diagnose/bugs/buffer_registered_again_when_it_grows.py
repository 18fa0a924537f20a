# kind: layer-replaced

import torch
from torch import nn


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow(4)

    def grow(self, length):
        table = torch.arange(length).float()[:, None]  # cause
        self.register_buffer("table", table, persistent=False)  # cause

    def forward(self, x):
        if len(x) > len(self.table):
            self.grow(len(x))
        return x + self.table[: len(x)]


model = Positions().cuda()
for length in (3, 9):
    model(torch.randn(length, 2).cuda())
