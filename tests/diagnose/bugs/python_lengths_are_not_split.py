# kind: wrong-split

import torch
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, lengths):
        scale = torch.tensor(lengths, device=x.device)
        return self.layer(x) / scale[:, None]


nn.DataParallel(Reader().cuda())(torch.randn(6, 4).cuda(), [1, 2, 3, 4, 5, 6])  # cause
