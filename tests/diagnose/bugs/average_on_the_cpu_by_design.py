# kind: device-mismatch

import copy

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()
average = copy.deepcopy(model).cpu()
with torch.no_grad():
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.mul_(0.9).add_(fast, alpha=0.1)  # cause
