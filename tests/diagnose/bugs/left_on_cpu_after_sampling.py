# kind: module-not-moved
# after: https://github.com/lucidrains/DALLE2-pytorch/issues/87
import copy

import torch
from torch import nn


class Trainer:
    def __init__(self, net):
        self.net = net.cuda()
        self.ema = copy.deepcopy(net)

    def sample(self):
        out = self.ema.cuda()(torch.randn(1, 3).cuda())
        self.ema.cpu()  # cause
        return out

    def update(self):
        for old, new in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            old.data = old.data * 0.9 + new.data * 0.1


trainer = Trainer(nn.Linear(3, 3))
for _ in range(2):
    trainer.update()
    trainer.sample()
