# kind: dtype-mismatch

import torch
from torch import nn


class Attention(nn.Module):
    def forward(self, x, hidden):
        scores = x @ x.t()
        return scores.masked_fill(hidden, -1e9).softmax(-1)  # cause


with torch.autocast("cuda"):
    Attention()(torch.randn(3, 4).cuda(), torch.eye(3).bool().cuda())
