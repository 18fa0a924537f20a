# kind: factory-without-device

import torch
from torch import nn


def prune(layer, keep):
    mask = (torch.rand(layer.out_features) < keep).float()  # cause
    layer.register_forward_hook(lambda module, inputs, output: output * mask)


model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
prune(model[0], 0.5)
model.cuda()(torch.randn(3, 4).cuda())
