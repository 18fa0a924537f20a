# kind: unregistered-tensor

import torch
from torch import nn


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.prior = torch.distributions.Normal(torch.zeros(2), torch.ones(2))  # cause

    def forward(self, x):
        return self.prior.log_prob(self.layer(x))


Flow().cuda()(torch.randn(4, 2).cuda())
