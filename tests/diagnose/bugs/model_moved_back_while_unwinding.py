# kind: factory-without-device

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4)

    def forward(self, x):
        return self.rnn(x, torch.zeros(1, x.size(1), 4))  # cause


model = Net().cuda()
try:
    model(torch.ones(3, 2, 4).cuda())
finally:
    model.cpu()
