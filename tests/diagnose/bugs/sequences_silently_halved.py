# kind: wrong-split

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, frames):
        return self.lstm(frames)[0]


model = nn.DataParallel(Tagger().cuda())  # cause
model(torch.randn(10, 3, 4).cuda()).sum().backward()
