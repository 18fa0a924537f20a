# kind: factory-without-device

import numpy as np
import torch
from torch import nn


class Filter(nn.Module):
    def forward(self, x):
        smooth = np.cumsum(x.detach().cpu().numpy(), axis=1)
        return torch.as_tensor(smooth)  # cause


nn.Sequential(nn.Linear(4, 4), Filter(), nn.Linear(4, 1)).cuda()(torch.randn(2, 4).cuda())
