# kind: unregistered-tensor

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.scale = torch.ones(4)  # cause

    def forward(self, x):
        return self.layer(x) * self.scale


torch.compile(Net().cuda(), backend="eager")(torch.ones(2, 4).cuda())
