# kind: device-mismatch

import torch
from torch import nn

blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)).cuda()
x = torch.ones(2, 4).cuda()
for _ in range(2):
    for block in blocks[:1]:
        x = block(x).detach()  # cause
        block.to("cpu")
