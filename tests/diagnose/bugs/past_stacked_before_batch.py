# kind: ungatherable-output
# after: https://github.com/huggingface/transformers/issues/1220

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.kv = nn.Linear(4, 8)

    def forward(self, x):
        key, value = self.kv(x).chunk(2, -1)
        present = torch.stack([key, value])  # cause
        return key * value, present  # cause


model = nn.DataParallel(Attention().cuda())
for rows in torch.randn(15, 4).split(8):
    model(rows.cuda())
