import traceback

import torch
from torch import nn

try:
    torch.ones(2) + torch.ones(2).cuda()
except RuntimeError:
    traceback.print_exc()
nn.Linear(3, 2).cuda()(torch.ones(4, 5).cuda())
