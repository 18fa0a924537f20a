# kind: out-of-memory
# memory: 64

import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(40))).cuda()


def evaluate(x):
    model.eval()  # cause
    return model(x).mean().item()  # cause


evaluate(torch.randn(2048, 256).cuda())
