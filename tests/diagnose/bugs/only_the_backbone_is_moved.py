# kind: module-not-moved

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(4, 2)  # cause

    def forward(self, x):
        return self.head(self.backbone(x))


backbone = nn.Linear(4, 4).cuda()
model = Classifier(backbone)  # cause
model(torch.randn(2, 4).cuda())
