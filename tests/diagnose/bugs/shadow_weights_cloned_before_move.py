# kind: input-not-moved

from torch import nn


class Shadow:
    def __init__(self, model):
        self.weights = {name: p.detach().clone() for name, p in model.named_parameters()}  # cause

    def update(self, model):
        for name, p in model.named_parameters():
            self.weights[name] = 0.99 * self.weights[name] + 0.01 * p.detach()


model = nn.Linear(3, 3)
shadow = Shadow(model)  # cause
model.cuda()
shadow.update(model)
