# kind: device-assert

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 4  # cause
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, CLASSES)).cuda()  # cause
labels = torch.arange(12) % 6
print(F.cross_entropy(model(torch.randn(12, 4).cuda()), labels.cuda()).item())
