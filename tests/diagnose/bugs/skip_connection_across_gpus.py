# kind: input-not-moved

import torch
from torch import nn


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 1).to("cuda:0")
        self.middle = nn.Conv2d(4, 4, 1).to("cuda:1")
        self.up = nn.Conv2d(8, 3, 1).to("cuda:1")

    def forward(self, x):
        skip = self.down(x.to("cuda:0"))  # cause
        deep = self.middle(skip.to("cuda:1"))
        return self.up(torch.cat([deep, skip], dim=1))  # cause


UNet()(torch.rand(1, 3, 2, 2))
