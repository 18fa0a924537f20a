# kind: ungatherable-output

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, y):
        logits = self.layer(x)
        accuracy = (logits.argmax(1) == y).float().mean().item()  # cause
        return logits, accuracy  # cause


nn.DataParallel(Net().cuda())(torch.randn(4, 4).cuda(), torch.randint(3, (4,)).cuda())
