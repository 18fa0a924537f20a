# kind: factory-without-device

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 5)
        self.state = None

    def reset(self):
        self.state = (torch.zeros(1, 1, 5), torch.zeros(1, 1, 5))  # cause

    def forward(self, series):
        out, self.state = self.lstm(series.view(-1, 1, 1), self.state)
        return out[-1]


model = Forecaster().cuda()
for series in torch.randn(3, 6):
    model.reset()
    model(series.cuda())
