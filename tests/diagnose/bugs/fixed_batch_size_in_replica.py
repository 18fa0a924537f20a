# kind: wrong-split

import torch
from torch import nn

BATCH = 8


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True)

    def start(self, x):
        zeros = x.new_zeros(1, BATCH, 6)  # cause
        return zeros, zeros

    def forward(self, x):
        return self.lstm(x, self.start(x))[0]


nn.DataParallel(Tagger().cuda())(torch.randn(BATCH, 5, 4).cuda())
