# kind: input-not-moved

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def step(model, batch, device):
    images, labels = batch
    images = images.to(device)  # cause
    return F.cross_entropy(model(images), labels)


model = nn.Linear(4, 3).cuda()
for batch in DataLoader(TensorDataset(torch.randn(8, 4), torch.randint(3, (8,))), batch_size=4):
    step(model, batch, "cuda").backward()
