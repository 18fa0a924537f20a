# kind: dtype-mismatch

import torch
from torch import nn

backbone, head = nn.Linear(4, 8).cuda(), nn.Linear(8, 2).cuda()


def features(x):
    with torch.no_grad(), torch.autocast("cuda"):  # cause
        return backbone(x)  # cause


head(features(torch.randn(3, 4).cuda()))
