# kind: input-not-moved

import torch
from torch import nn
from torch.utils.data import DataLoader

head = nn.Linear(2, 2).cuda()
for batch in DataLoader([{"views": (torch.ones(2), torch.ones(2))}] * 2, batch_size=2):  # cause
    head(batch["views"][0])
