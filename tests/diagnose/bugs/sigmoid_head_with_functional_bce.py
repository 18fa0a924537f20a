# kind: autocast-refusal

import torch
import torch.nn.functional as F
from torch import nn


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return torch.sigmoid(self.layer(x))  # cause


def loss_of(critic, x):
    chance = critic(x)
    return F.binary_cross_entropy(chance, torch.ones_like(chance))  # cause


with torch.autocast("cuda"):
    loss_of(Critic().cuda(), torch.randn(4, 4).cuda())
