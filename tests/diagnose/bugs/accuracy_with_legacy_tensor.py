# kind: factory-without-device
# after: https://github.com/bentrevett/pytorch-pos-tagging/pull/5

import torch
from torch import nn


def accuracy(scores, tags, pad):
    kept = (tags != pad).nonzero()
    correct = scores.argmax(1, keepdim=True)[kept].squeeze(1).eq(tags[kept])
    return correct.sum() / torch.FloatTensor([tags[kept].shape[0]])  # cause


model = nn.Linear(4, 3).cuda()
print(accuracy(model(torch.randn(6, 4).cuda()), torch.tensor([1, 2, 0, 1, 1, 2]).cuda(), 0))
