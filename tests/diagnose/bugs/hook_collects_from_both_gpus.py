# kind: replica-state-lost

import torch
from torch import nn


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.seen = []
        self.body.register_forward_hook(lambda module, given, out: self.seen.append(out))  # cause

    def forward(self, x):
        return self.head(self.body(x))


model = nn.DataParallel(Features().cuda())
model(torch.randn(4, 4).cuda())
torch.cat(model.module.seen)
