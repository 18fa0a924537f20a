# kind: dtype-mismatch

import torch
from torch import nn


def shares(scores):
    table = scores.new_zeros(8)
    totals = scores.sum(1)
    table[torch.arange(4, device=scores.device)] = totals / 2  # cause
    return table


head = nn.Linear(3, 2).cuda()
features = torch.randn(4, 3, device="cuda")
with torch.autocast("cuda"):
    shares(head(features))
