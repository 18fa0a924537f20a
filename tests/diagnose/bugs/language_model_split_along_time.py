# kind: wrong-split

import torch
from torch import nn


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4, 2)

    def forward(self, words, state):
        return self.lstm(self.embed(words), state)


model = nn.DataParallel(Language()).cuda()  # cause
state = (torch.zeros(2, 3, 4).cuda(), torch.zeros(2, 3, 4).cuda())
model(torch.randint(9, (10, 3)).cuda(), state)
