# kind: replica-uses-original

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.project = nn.Linear(4, 6), nn.Linear(4, 6)
        self.shortcut = lambda x: self.project(x)  # cause

    def forward(self, x):
        return self.main(x) + self.shortcut(x)


nn.DataParallel(nn.Sequential(Block())).cuda()(torch.randn(6, 4).cuda())
