# kind: discarded-move

import torch
from torch import nn


def prepare(rows, device):
    x = torch.tensor(rows, dtype=torch.float32)
    x.unsqueeze(0).to(device)  # cause
    return x


nn.Linear(2, 1).cuda()(prepare([1, 2], "cuda"))
