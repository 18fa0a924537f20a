# kind: device-mismatch

from torch import nn


class Ema:
    def __init__(self, model, device="cpu"):
        self.device = device
        self.params = [p.detach().clone().to(self.device) for p in model.parameters()]

    def update(self, model):
        for s, p in zip(self.params, model.parameters(), strict=True):
            s.data = 0.9 * s.data + 0.1 * p.data  # cause


model = nn.Linear(4, 2).cuda()
Ema(model).update(model)
