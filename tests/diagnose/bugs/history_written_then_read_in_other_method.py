# kind: replica-state-lost

import torch
from torch import nn


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.kl = nn.Linear(4, 4), 0

    def penalty(self):
        return 0.1 * self.kl

    def forward(self, x):
        mean = self.layer(x)
        self.kl = mean.pow(2).sum()  # cause
        return mean


model = nn.DataParallel(Vae().cuda())
(model(torch.randn(4, 4).cuda()).sum() + model.module.penalty()).backward()
