# kind: layer-replaced

import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(8))).cuda()
model[5][0] = nn.Linear(4, 4)  # cause
model(torch.ones(2, 4).cuda())
