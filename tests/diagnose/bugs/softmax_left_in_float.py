# kind: dtype-mismatch
# after: https://github.com/lum3on/comfyui_HiDream-Sampler/issues/11

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = F.softmax(q @ k.transpose(1, 2), dim=-1, dtype=torch.float32)  # cause
        weights = F.dropout(weights, 0.1)
        return torch.matmul(weights, v)


Attention().cuda().half()(torch.randn(2, 3, 4).cuda().half())
