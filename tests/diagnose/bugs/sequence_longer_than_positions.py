# kind: device-assert
# after: https://github.com/bentrevett/pytorch-seq2seq/issues/69

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, max_length=8):
        super().__init__()
        self.tokens = nn.Embedding(30, 4)
        self.positions = nn.Embedding(max_length, 4)  # cause

    def forward(self, source):
        where = torch.arange(0, source.shape[1], device=source.device).unsqueeze(0)
        return self.tokens(source) + self.positions(where)


model = Encoder().cuda()
for length in (5, 12):
    print(model(torch.randint(30, (2, length)).cuda()).sum().item())
