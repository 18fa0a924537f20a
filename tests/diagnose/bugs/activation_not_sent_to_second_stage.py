# kind: input-not-moved

import torch
from torch import nn


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4).to("cuda:0")
        self.second = nn.Linear(4, 2).to("cuda:1")

    def forward(self, x):
        x = torch.relu(self.first(x.to("cuda:0")))  # cause
        return self.second(x)  # cause


Stages()(torch.randn(2, 4))
