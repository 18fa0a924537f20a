# kind: ungatherable-output
# after: https://github.com/kaituoxu/Speech-Transformer/issues/2

import torch
from torch import nn


def pad(rows):
    longest = max(len(row) for row in rows)  # cause
    padded = rows[0].new_zeros(len(rows), longest)  # cause
    for i, row in enumerate(rows):
        padded[i, : len(row)] = row
    return padded


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)

    def forward(self, targets):
        return self.embed(pad([row[row != 0] for row in targets]))


targets = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0], [5, 6, 0, 0], [1, 0, 0, 0]])
nn.DataParallel(Decoder().cuda())(targets.cuda())
