# kind: wrapper-attribute

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Linear(4, 8), nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(self.body(x))


model = nn.DataParallel(Net())
model.fc = nn.Linear(8, 2)  # cause
model.cuda()(torch.randn(4, 4))
