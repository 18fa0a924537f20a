# kind: hardcoded-device

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight  # cause
        self.embed.to("cuda:0")
        self.body.to("cuda:1")
        self.head.to("cuda:1")  # cause

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens).to("cuda:1")))


Net()(torch.randint(9, (3,)).to("cuda:0"))
