# kind: input-not-moved

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)

    def forward(self, tokens, lengths):
        return self.embed(tokens).sum(1) / lengths.unsqueeze(1).float()


model = Mean().cuda()
data = TensorDataset(torch.randint(9, (8, 5)), torch.randint(1, 5, (8,)), torch.randn(8, 4))
for tokens, lengths, target in DataLoader(data, batch_size=4):
    tokens, target = tokens.cuda(), target.cuda()  # cause
    F.mse_loss(model(tokens, lengths), target)
