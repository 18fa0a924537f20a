# kind: stale-optimizer

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # cause
model[-1] = nn.Linear(8, 2).cuda()  # cause
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(4, 4).cuda()).sum().backward()
    optimizer.step()
