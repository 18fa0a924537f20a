# kind: factory-without-device

import torch
from torch import nn


class LabelSmoothing(nn.Module):
    def __init__(self, classes, amount=0.1):
        super().__init__()
        self.classes, self.amount = classes, amount

    def forward(self, logits, target):
        spread = torch.full(logits.shape, self.amount / (self.classes - 1))  # cause
        spread.scatter_(1, target.unsqueeze(1), 1 - self.amount)
        return -(spread * logits.log_softmax(-1)).sum(-1).mean()


model = nn.Linear(4, 3).cuda()
LabelSmoothing(3)(model(torch.randn(5, 4).cuda()), torch.randint(3, (5,)).cuda())
