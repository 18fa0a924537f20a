# kind: device-assert

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 1)).cuda()  # cause
criterion = nn.BCELoss()  # cause
scores = model(100 * torch.randn(16, 4).cuda())  # cause
print(criterion(scores, torch.ones(16, 1).cuda()).item())
