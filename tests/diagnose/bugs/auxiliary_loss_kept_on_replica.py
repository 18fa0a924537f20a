# kind: replica-state-lost

import torch
from torch import nn


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 2)
        self.balance = 0.0

    def forward(self, x):
        shares = self.gate(x).softmax(-1)
        self.balance = shares.mean(0).var()  # cause
        return shares


parallel = nn.DataParallel(Router()).cuda()
loss = parallel(torch.randn(6, 4).cuda()).sum() + parallel.module.balance
loss.backward()
