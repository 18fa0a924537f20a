import torch
from settings import DEVICE
from torch import nn


def noise_like(x):
    return torch.randn(x.shape).to(DEVICE)  # cause


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x + 0.1 * noise_like(x))
