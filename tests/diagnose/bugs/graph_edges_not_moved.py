# kind: factory-without-device

import torch
from torch import nn


class Graph:
    def __init__(self, nodes, edges):
        self.nodes, self.edges = nodes, edges


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, nodes, edges):
        source, target = edges
        return torch.zeros_like(nodes).index_add(0, target, self.layer(nodes)[source])


def load():
    pairs = [(0, 1), (1, 2), (2, 0)]
    return Graph(torch.randn(3, 4), torch.tensor(pairs).t())  # cause


graph = load()
graph.nodes = graph.nodes.cuda()  # cause
Convolution().cuda()(graph.nodes, graph.edges)
