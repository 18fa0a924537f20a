# kind: parameter-lost

import torch
from torch import nn


class Prompt(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.prefix = nn.Parameter(torch.zeros(4))
        self.table = nn.Parameter(torch.randn(2, 4)).to(device).unsqueeze(0)  # cause

    def forward(self, x):
        return self.layer(x + self.table + self.prefix)


model = Prompt("cuda").cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(2, 4).cuda()).sum().backward()
optimizer.step()
