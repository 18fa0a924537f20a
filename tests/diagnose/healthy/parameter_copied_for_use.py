import torch
from torch import nn


class Offloaded(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        self.working = self.weight.to(x.device)
        return x * self.working


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        weight = nn.Parameter(torch.ones(4))
        self.working = weight.cuda()
        self.weight = weight


model, late = Offloaded(), Late()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4).cuda()).sum().backward()
optimizer.step()
