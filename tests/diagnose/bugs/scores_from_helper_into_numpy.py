# kind: must-be-on-cpu

import numpy as np
import torch
from torch import nn


@torch.no_grad()
def scores_of(model, x):
    return model(x.cuda()).sigmoid().squeeze(1)  # cause


def area(scores, labels):
    order = np.argsort(scores.numpy())  # cause
    return labels[order].cumsum().mean()


area(scores_of(nn.Linear(4, 1).cuda(), torch.randn(6, 4)), np.ones(6))
