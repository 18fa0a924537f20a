# kind: wrong-first-device
# gpus: 4

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()  # cause
model = nn.DataParallel(model, device_ids=[2, 3])  # cause
model(torch.randn(4, 4))
