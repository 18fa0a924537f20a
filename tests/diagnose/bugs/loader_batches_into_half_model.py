# kind: dtype-mismatch

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Conv2d(3, 2, 1)).cuda()
model.half()  # cause
for (images,) in DataLoader(TensorDataset(torch.rand(4, 3, 2, 2)), batch_size=2):
    images = images.cuda()  # cause
    model(images)
