# kind: dtype-mismatch

import torch
from torch import nn


def to_half(model):
    model.half()  # cause
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.float()  # cause
    return model


model = to_half(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).cuda())
model(torch.randn(2, 4).cuda().half())
