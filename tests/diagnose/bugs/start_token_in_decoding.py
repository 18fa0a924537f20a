# kind: factory-without-device

import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, token):
        return self.out(self.embed(token))

    def generate(self, teacher):
        token = teacher[:1]
        for step in range(3):
            scores = self(token)
            if step == 0:
                print("teacher forcing")
                token = teacher[1:2]
            else:
                token = torch.LongTensor([scores.argmax().item()])  # cause


Decoder().cuda().generate(torch.tensor([1, 2, 3]).cuda())
