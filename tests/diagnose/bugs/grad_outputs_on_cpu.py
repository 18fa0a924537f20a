# kind: factory-without-device

import torch
from torch import nn

net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()


def derivative(u, x):
    ones = torch.ones(u.shape)  # cause
    return torch.autograd.grad(u, x, grad_outputs=ones, create_graph=True)[0]


x = torch.rand(5, 2, device="cuda", requires_grad=True)
derivative(net(x), x)
