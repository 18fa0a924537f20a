# kind: factory-without-device
# after: https://github.com/Lightning-AI/pytorch-lightning/issues/3738

import torch
from torch import nn


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, batch_first=True)

    def init_hidden(self, batch):
        h = torch.zeros(1, batch, 8)  # cause
        c = torch.zeros(1, batch, 8)  # cause
        return h, c

    def forward(self, x, state):
        out, state = self.lstm(x, state)
        return out, state


def train(model):
    state = model.init_hidden(3)
    for _ in range(2):
        state = tuple(part.detach() for part in state)
        _, state = model(torch.randn(3, 5, 4).cuda(), state)


train(CharModel().cuda())
