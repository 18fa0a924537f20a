# kind: unregistered-tensor

import torch
from torch import nn


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1).cuda()  # cause

    def forward(self, x):
        return x - self.mean


model = nn.DataParallel(nn.Sequential(Normalize(), nn.Conv2d(3, 2, 1))).cuda()
model(torch.rand(4, 3, 2, 2))
