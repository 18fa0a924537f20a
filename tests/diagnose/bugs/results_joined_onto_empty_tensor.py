# kind: factory-without-device

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()


def predict(batches):
    everything = torch.empty(0, 2)  # cause
    for x in batches:
        everything = torch.cat((everything, model(x.cuda())))
    return everything


predict(torch.randn(3, 2, 4))
