# kind: ungatherable-output

import torch
import torch.nn.functional as F
from torch import nn


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 2)

    def forward(self, x, y):
        logits = self.net(x)
        return F.cross_entropy(logits, y), logits


model = nn.DataParallel(WithLoss()).cuda()
outputs = model(torch.randn(6, 4).cuda(), torch.randint(2, (6,)).cuda())  # cause
loss = outputs[0] / 2
loss.backward()  # cause
