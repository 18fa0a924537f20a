# kind: wrong-split

import torch
from torch import nn


class Graphs:
    def __init__(self, nodes):
        self.nodes = nodes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, weights, graphs):
        return self.layer(graphs.nodes).mean(0) * weights


model = nn.DataParallel(Net()).cuda()
graphs = Graphs(torch.randn(6, 4).cuda())  # cause
model(torch.randn(6, 2).cuda(), graphs)  # cause
