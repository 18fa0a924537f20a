# kind: wrong-split

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x, mask):
        return self.attend(x, x, x, attn_mask=mask)[0]


model = nn.DataParallel(Model().cuda())
mask = torch.ones(6, 6).triu(1).bool().cuda()  # cause
model(torch.randn(4, 6, 4).cuda(), mask)  # cause
