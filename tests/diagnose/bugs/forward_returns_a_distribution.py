# kind: ungatherable-output

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return torch.distributions.Categorical(logits=self.layer(x))  # cause


nn.DataParallel(Policy().cuda())(torch.randn(4, 4).cuda()).sample()
