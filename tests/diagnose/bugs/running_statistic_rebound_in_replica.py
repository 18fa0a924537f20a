# kind: replica-state-lost

import torch
from torch import nn


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)  # cause
        return x - self.centre


model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), Centre())).cuda()
for _ in range(3):
    model(torch.randn(6, 4).cuda())
