# kind: hardcoded-device

import torch
import torch.nn.functional as F
from torch import nn

model = nn.DataParallel(nn.Linear(4, 2).cuda(), output_device=1)  # cause
labels = torch.randint(2, (4,)).cuda()  # cause
F.cross_entropy(model(torch.randn(4, 4)), labels)
