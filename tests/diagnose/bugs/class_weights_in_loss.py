# kind: module-not-moved

import torch
from torch import nn


def make_loss(counts):
    weights = 1 / torch.tensor(counts, dtype=torch.float)  # cause
    return nn.CrossEntropyLoss(weight=weights / weights.sum())  # cause


model = nn.Linear(4, 3).cuda()
criterion = make_loss([5, 1, 2])  # cause
criterion(model(torch.randn(6, 4).cuda()), torch.randint(3, (6,)).cuda())
