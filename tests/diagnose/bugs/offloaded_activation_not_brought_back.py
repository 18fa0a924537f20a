# kind: device-mismatch

import torch
from torch import nn


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        kept = []
        kept.append(x.cpu())
        x = self.up(self.down(x))
        return x + kept[0]  # cause


Skips().cuda()(torch.ones(2, 4).cuda())
