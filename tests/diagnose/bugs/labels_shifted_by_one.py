# kind: device-assert

import torch
import torch.nn.functional as F
from torch import nn


def read_rows():
    return [("a", "1"), ("b", "2"), ("c", "3")]


labels = torch.tensor([int(rating) for _, rating in read_rows()])  # cause
model = nn.Linear(4, 3).cuda()  # cause
print(F.cross_entropy(model(torch.randn(3, 4).cuda()), labels.cuda()).item())
