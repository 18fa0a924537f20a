# kind: replica-state-lost

import torch
from torch import nn


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(4)), False

    def start(self, x):
        self.shift.data.copy_(-x.mean(0))
        self.ready = True  # cause

    def forward(self, x):
        if not self.ready:
            self.start(x)
        return x + self.shift


nn.DataParallel(ActNorm().cuda())(torch.randn(4, 4).cuda())
