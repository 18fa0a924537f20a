# kind: must-be-on-cpu

import torch

counts = torch.tensor([2, 3, 1]).cuda()
edges = counts.cumsum(0)[:-1]  # cause
torch.tensor_split(torch.randn(6, 2).cuda(), edges)  # cause
