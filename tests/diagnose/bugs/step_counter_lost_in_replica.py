# kind: replica-state-lost

import torch
from torch import nn


class Warmup(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.Linear(4, 4), 0

    def ramp(self):
        return min(1.0, self.steps / 10)

    def forward(self, x):
        if self.training:
            self.steps += 1  # cause
        return x + self.ramp() * self.layer(x)


nn.DataParallel(Warmup().cuda())(torch.randn(4, 4).cuda())
