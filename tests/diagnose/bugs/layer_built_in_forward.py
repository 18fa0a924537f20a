# kind: module-not-moved

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        x = self.conv(x).flatten(1)
        head = nn.Linear(x.size(1), 2)  # cause
        return head(x)


Net().cuda()(torch.rand(2, 3, 6, 6).cuda())
