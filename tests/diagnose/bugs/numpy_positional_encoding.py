# kind: factory-without-device
# after: https://github.com/wingedsheep/transformer/issues/4

import numpy as np
import torch
from torch import nn


def positional_encoding(length, width):
    angles = np.arange(length)[:, None] / np.power(100, np.arange(width)[None] / width)
    return torch.from_numpy(np.sin(angles)).float()  # cause


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)

    def forward(self, tokens):
        x = self.embed(tokens)
        return x + positional_encoding(x.size(1), x.size(2))


Encoder().cuda()(torch.randint(20, (2, 5)).cuda())
