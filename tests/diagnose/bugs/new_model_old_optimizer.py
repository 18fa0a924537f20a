# kind: stale-optimizer

import torch
from torch import nn


def make():
    return nn.Linear(4, 2).cuda()


model = make()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # cause
for fold in range(2):
    if fold:
        model = make()  # cause
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(3, 4).cuda()).sum().backward()
        optimizer.step()
