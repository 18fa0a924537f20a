# kind: hardcoded-device

import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device  # cause
        self.cell = nn.GRUCell(4, 4)

    def forward(self, x):
        state = torch.zeros(len(x), 4, device=self.device)  # cause
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state


device = torch.device("cuda:0")
nn.DataParallel(Decoder(device)).to(device)(torch.randn(4, 3, 4).to(device))
