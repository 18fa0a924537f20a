# kind: nondeterministic-operator

import torch
import torch.nn.functional as F
from torch import nn


def seed_everything(seed):
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(True)  # cause


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.flow = nn.Conv2d(1, 2, 1)

    def forward(self, x):
        return F.grid_sample(x, self.flow(x).permute(0, 2, 3, 1), align_corners=False)  # cause


seed_everything(0)
Warp().cuda()(torch.rand(1, 1, 4, 4).cuda()).sum().backward()
