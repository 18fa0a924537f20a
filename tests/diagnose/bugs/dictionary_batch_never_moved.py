# kind: input-not-moved

import torch
from torch import nn
from torch.utils.data import DataLoader

table = nn.Embedding(9, 2).cuda()
for batch in DataLoader([{"id": "a", "words": torch.tensor([1, 2])}] * 2, batch_size=2):  # cause
    table(batch["words"])
