# kind: optimizer-before-move

import torch
from torch import nn


class Trainer:
    def __init__(self):
        self.model = nn.Linear(4, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def step(self, device):
        self.model(torch.randn(2, 4, device=device)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def resume(self, state):
        self.optimizer.load_state_dict(state)  # cause

    def fit(self):
        self.model.to("cuda")  # cause
        self.step("cuda")


old, new = Trainer(), Trainer()
old.fit()
new.resume(old.optimizer.state_dict())  # cause
new.fit()
