# kind: layer-replaced

import torch
from torch import nn


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.zeros(base.in_features, 2))  # cause
        self.up = nn.Parameter(torch.zeros(2, base.out_features))  # cause

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def inject(model):
    for name, child in model.named_children():
        if isinstance(child, nn.Linear):
            setattr(model, name, Adapted(child))  # cause


model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).cuda()
inject(model)
model(torch.randn(2, 4).cuda())
