# kind: module-not-moved
import io

import torch
from torch import nn


def save(model):
    torch.save(model.cpu().state_dict(), io.BytesIO())  # cause


model = nn.Linear(4, 2).cuda()
for _ in range(2):
    model(torch.randn(3, 4).cuda())
    save(model)
