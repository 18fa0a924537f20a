# kind: replica-state-lost

import torch
from torch import nn


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)
        self.weights = None

    def forward(self, x):
        self.weights = self.score(x).softmax(1)  # cause
        return (self.weights * x).sum(1)


pool = Pool().cuda()
nn.DataParallel(pool)(torch.randn(4, 3, 4).cuda())
print(pool.weights.max())
