# kind: module-not-moved

import torch
import torch.nn.functional as F
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


class Agent:
    def __init__(self, device):
        self.device = device
        self.online = mlp().to(device)
        self.target = mlp()  # cause
        self.target.load_state_dict(self.online.state_dict())

    def learn(self, states, following):
        states, following = states.to(self.device), following.to(self.device)
        return F.mse_loss(self.online(states), self.target(following).detach())


Agent("cuda").learn(torch.randn(3, 4), torch.randn(3, 4))
