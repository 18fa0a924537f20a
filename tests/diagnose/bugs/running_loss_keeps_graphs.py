# kind: out-of-memory
# memory: 48

import torch
from torch import nn


class Meter:
    def __init__(self):
        self.total = 0

    def update(self, value):
        self.total += value  # cause


model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()).cuda().eval()
meter = Meter()
for _ in range(100):
    loss = model(torch.randn(1024, 8).cuda()).mean()
    meter.update(loss)  # cause
