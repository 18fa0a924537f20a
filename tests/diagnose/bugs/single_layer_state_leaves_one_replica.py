# kind: wrong-split

import torch
from torch import nn


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, batch_first=True)

    def start(self, batch):
        return torch.zeros(1, batch, 6, device="cuda")  # cause

    def forward(self, words, hidden):
        return self.gru(words, hidden)


model = nn.DataParallel(Speaker()).cuda()
model(torch.randn(8, 5, 4).cuda(), model.module.start(8))  # cause
