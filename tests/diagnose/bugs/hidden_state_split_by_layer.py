# kind: wrong-split
# after: https://github.com/HomeroRR/rmm/issues/3

import torch
from torch import nn


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, num_layers=2, batch_first=True)

    def forward(self, words, hidden):
        return self.gru(words, hidden)[0]


model = nn.DataParallel(Speaker()).cuda()
hidden = torch.zeros(2, 8, 6).cuda()  # cause
model(torch.randn(8, 5, 4).cuda(), hidden)  # cause
