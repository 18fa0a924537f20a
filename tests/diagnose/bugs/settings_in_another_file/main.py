# kind: hardcoded-device

import settings
import torch
from network import Net
from torch import nn

model = nn.DataParallel(Net()).to(settings.DEVICE)
model(torch.randn(4, 4).to(settings.DEVICE))
