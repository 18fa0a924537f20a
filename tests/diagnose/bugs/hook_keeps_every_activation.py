# kind: out-of-memory
# memory: 48
import collections

import torch
from torch import nn


class Recorder:
    def __init__(self, layer):
        self.seen = collections.defaultdict(list)
        layer.register_forward_hook(self.keep)

    def keep(self, layer, given, out):
        self.seen["layer"].append(out.detach())  # cause


model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 1)).cuda()
recorder = Recorder(model[0])
for _ in range(100):
    model(torch.randn(1024, 8).cuda())
