# kind: move-to-none

import torch
from torch import nn


class Runner:
    def __init__(self, device=None):
        self.device = device  # cause
        self.model = nn.Linear(4, 2).cuda()

    def run(self, x):
        x = x.to(self.device)  # cause
        return self.model(x)


Runner().run(torch.randn(2, 4))
