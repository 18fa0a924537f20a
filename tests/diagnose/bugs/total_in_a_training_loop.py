# kind: out-of-memory
# memory: 48

import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 1)).cuda()


def epoch():
    total = 0
    for _ in range(100):
        x = torch.randn(1024, 8).cuda()
        loss = model(x).mean()
        loss = loss * 2
        total = total + loss  # cause
    return total


epoch()
