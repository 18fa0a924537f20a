# kind: device-assert

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def collate(items):
    tags = [torch.tensor(item) for item in items]
    return nn.utils.rnn.pad_sequence(tags, batch_first=True, padding_value=-1)  # cause


model = nn.Linear(4, 3).cuda()
for tags in DataLoader([[0, 1, 2], [1]], batch_size=2, collate_fn=collate):
    logits = model(torch.randn(*tags.shape, 4).cuda())
    print(F.cross_entropy(logits.transpose(1, 2), tags.cuda()).item())  # cause
