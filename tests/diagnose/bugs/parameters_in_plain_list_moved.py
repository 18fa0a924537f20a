# kind: parameter-lost

import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.gains = [nn.Parameter(torch.ones(4)).cuda() for _ in range(2)]  # cause

    def forward(self, x):
        return self.layer(x) * self.gains[0] + self.gains[1]


model = Mixer().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(2, 4).cuda()).sum().backward()
optimizer.step()
