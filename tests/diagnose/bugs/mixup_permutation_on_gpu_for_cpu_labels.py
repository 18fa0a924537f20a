# kind: input-not-moved

import torch
from torch.utils.data import DataLoader, TensorDataset


def mixup(x, y):
    order = torch.randperm(len(x)).to(x.device)
    return 0.5 * x + 0.5 * x[order], y[order]


for x, y in DataLoader(TensorDataset(torch.randn(8, 4), torch.randint(3, (8,))), batch_size=4):
    mixed, other = mixup(x.cuda(), y)  # cause
