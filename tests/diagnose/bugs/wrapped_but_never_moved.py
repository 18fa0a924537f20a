# kind: module-not-moved

import torch
from torch import nn


def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))  # cause
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)  # cause
    return model


build()(torch.randn(4, 4).cuda())
