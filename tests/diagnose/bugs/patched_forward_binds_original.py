# kind: replica-uses-original

import types

import torch
import torch.nn.functional as F
from torch import nn


def doubled(self, x):
    return 2 * F.linear(x, self.weight)


layer = nn.Linear(4, 4)
layer.forward = types.MethodType(doubled, layer)  # cause
nn.DataParallel(nn.Sequential(layer).cuda())(torch.randn(4, 4).cuda())
