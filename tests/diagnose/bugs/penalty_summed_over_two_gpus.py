# kind: input-not-moved

import torch
from torch import nn

model = nn.ModuleList([nn.Linear(2, 2).to("cuda:0"), nn.Linear(2, 2).to("cuda:1")])
norms = [p.norm() for p in model.parameters()]  # cause
total = torch.stack(norms).sum()
