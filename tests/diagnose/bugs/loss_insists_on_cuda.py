# kind: hardcoded-device
# after: https://github.com/NVlabs/SPADE/pull/97

import torch
import torch.nn.functional as F
from torch import nn


class FeatureLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 1).cuda()  # cause

    def forward(self, x, y):
        return F.l1_loss(self.features(x), self.features(y))


device = torch.device("cpu")
generator = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)).to(device)
criterion = FeatureLoss()
images = torch.rand(2, 3, 4, 4).to(device)
criterion(generator(images), images)
