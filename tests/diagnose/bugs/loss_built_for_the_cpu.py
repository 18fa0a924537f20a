# kind: hardcoded-device
# after: https://github.com/meteofrance/mfai/pull/114

import torch
import torch.nn.functional as F
from torch import nn


class Perceptual(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device
        self.features = nn.Conv2d(3, 4, 1)

    def forward(self, guess, truth):
        mean = torch.tensor([0.5, 0.4, 0.4], device=self.device).view(1, 3, 1, 1)  # cause
        return F.mse_loss(self.features(guess - mean), self.features(truth - mean))


loss = Perceptual().cuda()
loss(torch.rand(2, 3, 4, 4).cuda(), torch.rand(2, 3, 4, 4).cuda())
