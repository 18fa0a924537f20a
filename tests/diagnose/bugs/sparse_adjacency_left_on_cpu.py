# kind: factory-without-device

import torch


def normalise(edges, count):
    return torch.sparse_coo_tensor(edges, torch.ones(edges.size(1)), (count, count))  # cause


adjacency = normalise(torch.tensor([[0, 1], [1, 2]]), 3)  # cause
features = torch.randn(3, 4).cuda()
torch.sparse.mm(adjacency, features)
