# kind: replica-uses-original

import torch
from torch import nn


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.features = None
        self.body.register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.features = output  # cause

    def forward(self, x):
        self.body(x)
        return self.features.relu()


nn.DataParallel(Probe().cuda())(torch.ones(4, 4).cuda())
