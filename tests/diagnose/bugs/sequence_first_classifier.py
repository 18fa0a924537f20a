# kind: wrong-split

import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(9, 4), nn.GRU(4, 4), nn.Linear(4, 2)

    def forward(self, text):
        return self.out(self.gru(self.embed(text))[0][-1])


model = nn.DataParallel(Classifier().cuda())  # cause
text, labels = torch.randint(9, (10, 3)).cuda(), torch.randint(2, (3,)).cuda()
F.cross_entropy(model(text), labels)
