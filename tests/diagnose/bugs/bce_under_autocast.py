# kind: autocast-refusal

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()).cuda()
criterion = nn.BCELoss()  # cause
with torch.autocast("cuda"):
    loss = criterion(model(torch.randn(4, 4).cuda()), torch.ones(4, 1).cuda())  # cause
