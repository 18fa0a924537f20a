# kind: input-not-moved

import torch
from torch import nn


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4).to(i) for i in range(2))

    def forward(self, x):
        mask = (x[:, :1] > 0).float()  # cause
        for layer in self.layers:
            x = x.to(layer.weight.device)  # cause
            x = layer(x) * mask
        return x


Stages()(torch.randn(2, 4).to(0))
