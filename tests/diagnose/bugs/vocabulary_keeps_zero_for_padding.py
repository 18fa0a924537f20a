# kind: device-assert

import torch
from torch import nn

words = ["a", "b", "c"]
ids = {word: position + 1 for position, word in enumerate(words)}  # cause
embed = nn.Embedding(len(ids), 4, padding_idx=0).cuda()  # cause
print(embed(torch.tensor([ids[word] for word in words]).cuda()).sum().item())
