# kind: wrong-split
# after: https://github.com/pytorch/pytorch/issues/27046

import torch
from torch import nn


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 4)

    def forward(self, images, classes):
        return self.project(images) @ classes.t()


model = nn.DataParallel(Matcher()).cuda()
classes = torch.randn(21, 4).cuda()
scores = model(torch.randn(8, 6).cuda(), classes)  # cause
