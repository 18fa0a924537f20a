# kind: dtype-mismatch

import torch
from torch import nn


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 4)

    def forward(self, x):
        state = torch.zeros(len(x), 4, device=x.device)  # cause
        return self.mix(torch.cat([x, state], dim=1))


Smoother().cuda().half()(torch.randn(2, 4).cuda().half())
