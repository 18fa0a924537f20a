# kind: unregistered-module

import torch
from torch import nn


class MultiTask(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Linear(4, 8)
        self.heads = {}  # cause
        for name, classes in tasks.items():
            self.heads[name] = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, classes))  # cause

    def forward(self, x):
        x = self.trunk(x)
        return {name: head(x) for name, head in self.heads.items()}


MultiTask({"age": 1, "mood": 3}).to("cuda")(torch.randn(2, 4, device="cuda"))
