# kind: out-of-memory
# memory: 48

import torch
from torch import nn

cell = nn.RNNCell(8, 256).cuda()


def run(chunks):
    hidden = torch.zeros(1024, 256).cuda()
    for chunk in chunks:
        hidden = cell(chunk.cuda(), hidden)  # cause
        hidden.mean().backward(retain_graph=True)  # cause


run(torch.randn(60, 1024, 8))
