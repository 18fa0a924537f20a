# kind: unregistered-tensor

import torch
from torch import nn


class FocalLoss(nn.Module):
    def __init__(self, alpha):
        super().__init__()
        self.alpha = torch.tensor(alpha)  # cause

    def forward(self, logits, target):
        chosen = logits.log_softmax(1).gather(1, target[:, None]).squeeze(1)
        weight = self.alpha.gather(0, target)
        return -(weight * chosen).mean()


model = nn.Linear(4, 3).cuda()
criterion = FocalLoss([0.2, 0.3, 0.5])  # cause
criterion(model(torch.randn(5, 4).cuda()), torch.randint(3, (5,)).cuda())
