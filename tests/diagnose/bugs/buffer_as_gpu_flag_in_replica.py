# kind: hardcoded-device

import torch
from torch import nn


def causal(size, device="cuda:0"):
    return torch.ones(size, size, device=device).tril()  # cause


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x) @ causal(4)  # cause


nn.DataParallel(Net().cuda())(torch.randn(4, 4))
