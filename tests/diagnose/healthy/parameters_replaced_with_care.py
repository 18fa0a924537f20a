import copy

import torch
from torch import nn


def train(model, *optimizers):
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(3, 4, device="cuda")).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def make():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).cuda()


model = make()
first = torch.optim.SGD(model.parameters(), lr=0.1)
train(model, first)
model[1] = nn.Linear(4, 3).cuda()
train(model, first, torch.optim.SGD(model[1].parameters(), lr=0.1))
model[1] = nn.Linear(4, 5).cuda()
first.add_param_group({"params": model[1].parameters()})
train(model, first)
model[1] = nn.Linear(4, 5).cuda().requires_grad_(False)
train(model, first)
model[0] = nn.Sequential(model[0], nn.ReLU())
train(model, first)
model = make()
second = torch.optim.SGD(model.parameters(), lr=0.1)
nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
train(model, second)
teacher = copy.deepcopy(model)
train(nn.Sequential(teacher))
search = torch.optim.LBFGS(model.parameters(), max_iter=1)
model.zero_grad()
search.step(lambda: model(torch.ones(1, 4).cuda()).sum().backward() or 0.0)
