# kind: input-not-moved

import torch
import torch.nn.functional as F
from torch import nn


def balance(labels):
    share = labels.float().mean(0)
    return (1 - share) / share  # cause


labels = torch.tensor([[1, 0], [0, 1], [1, 1], [0, 0]])
weight = balance(labels)  # cause
model = nn.Linear(4, 2).cuda()
logits = model(torch.randn(4, 4).cuda())
F.binary_cross_entropy_with_logits(logits, labels.cuda().float(), pos_weight=weight)
