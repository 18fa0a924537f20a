# kind: ungatherable-output

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, batch_first=True)

    def forward(self, x):
        out, hidden = self.gru(x)
        return out, hidden  # cause


encoder, decoder = nn.DataParallel(Encoder().cuda()), nn.GRU(4, 6, batch_first=True).cuda()
x = torch.randn(8, 5, 4).cuda()
_, hidden = encoder(x)  # cause
decoder(x, hidden)
