# kind: input-not-moved

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(model, loader):
    for x, y in loader:
        x, y = x.cuda(), y.cuda()
        F.cross_entropy(model(x), y).backward()


def evaluate(model, loader):
    correct = 0
    for x, y in loader:  # cause
        guess = model(x.cuda()).argmax(1)  # cause
        correct += (guess == y).sum().item()
    return correct


model = nn.Linear(4, 3).cuda()
data = TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)))
loader = DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context="fork")
train(model, loader)
evaluate(model, loader)
