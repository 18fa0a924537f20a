# kind: replica-parameters

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        decay = sum(p.pow(2).sum() for p in self.parameters())  # cause
        return self.layer(x) + 0.01 * decay


nn.DataParallel(Net().cuda())(torch.randn(4, 4)).sum().backward()
