# kind: factory-without-device

import torch
from torch import nn


def penalty(critic, real, fake):
    alpha = torch.rand(real.size(0), 1)  # cause
    alpha = alpha.expand_as(real)
    mixed = (alpha * real + (1 - alpha) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return (slope.norm(dim=1) - 1).pow(2).mean()


critic = nn.Linear(4, 1).cuda()
penalty(critic, torch.randn(3, 4).cuda(), torch.randn(3, 4).cuda())
