# kind: must-be-on-cpu

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def predict(model, loader):
    guesses, truths = [], []
    for x, y in loader:
        truths.append(y)
        guesses.append(model(x.cuda()).argmax(1))  # cause
    return torch.cat(truths), torch.cat(guesses)


def accuracy(truth, guess):
    return (np.asarray(truth) == np.asarray(guess)).mean()


loader = DataLoader(TensorDataset(torch.randn(8, 4), torch.randint(3, (8,))), batch_size=4)
print(accuracy(*predict(nn.Linear(4, 3).cuda(), loader)))
