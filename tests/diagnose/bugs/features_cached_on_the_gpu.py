# kind: out-of-memory
# memory: 48

import torch
from torch import nn


class Index:
    def __init__(self):
        self.features = {}

    @torch.no_grad()
    def add(self, key, model, x):
        self.features[key] = model(x.cuda())  # cause


model, index = nn.Linear(8, 512).cuda(), Index()
for key in range(100):
    index.add(key, model, torch.randn(1024, 8))
