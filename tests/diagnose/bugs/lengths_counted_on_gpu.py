# kind: must-be-on-cpu

import torch
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, tokens):
        lengths = tokens.ne(0).sum(1)  # cause
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, True, False)
        return self.gru(packed)[1]


Reader().cuda()(torch.randint(1, 9, (3, 5)).cuda())
