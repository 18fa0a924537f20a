# kind: must-be-on-cpu

import numpy as np
import torch
from torch import nn


@torch.no_grad()
def validate(model, batches):
    losses = []
    for x in batches:
        losses.append(model(x.cuda()).mean())  # cause
    return losses


print(np.mean(validate(nn.Linear(3, 1).cuda(), torch.randn(3, 4, 3))))
