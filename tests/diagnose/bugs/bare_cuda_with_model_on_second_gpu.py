# kind: hardcoded-device

import torch
from torch import nn

device = torch.device("cuda:1")
model = nn.Linear(4, 2).to(device)


def evaluate(batches):
    for x in batches:
        x = x.cuda()  # cause
        print(model(x))


evaluate(torch.randn(2, 3, 4))
