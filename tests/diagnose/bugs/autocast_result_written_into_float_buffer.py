# kind: dtype-mismatch

import torch
from torch import nn


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(4, 4)

    def forward(self, x):
        out = torch.zeros_like(x)  # cause
        chosen = x[:, 0] > -9
        out[chosen] = self.expert(x[chosen])  # cause
        return out


with torch.autocast("cuda"):
    Experts().cuda()(torch.randn(3, 4).cuda())
