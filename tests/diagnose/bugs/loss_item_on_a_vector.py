# kind: ungatherable-output

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.layer(x).mean()}  # cause


@torch.no_grad()
def evaluate(model):
    out = model(torch.randn(6, 4).cuda())  # cause
    return out["loss"].item()  # cause


evaluate(nn.DataParallel(Net().cuda()))
