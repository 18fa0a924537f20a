# kind: factory-without-device

import torch
import torch.nn.functional as F
from torch import nn


class Edges(nn.Module):
    KERNEL = torch.tensor([[[[1.0, -1.0]]]])  # cause

    def forward(self, x):
        return F.conv2d(x, self.KERNEL)


Edges().cuda()(torch.rand(2, 1, 4, 4).cuda())
