import copy

import torch
from torch import nn


class Offloaded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        self.working = self.layer.weight.to(x.device).t()
        return x @ self.working


model = copy.deepcopy(Offloaded())
model(torch.ones(4).cuda())
