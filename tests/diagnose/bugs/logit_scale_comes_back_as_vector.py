# kind: ungatherable-output

import torch
from torch import nn


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.layer(x), self.scale.exp()  # cause


model = nn.DataParallel(Clip().cuda())
features, scale = model(torch.randn(6, 4).cuda())  # cause
logits = scale * features @ features.t()
