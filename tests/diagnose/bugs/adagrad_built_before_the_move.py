# kind: optimizer-before-move

import torch
from torch import nn

model = nn.Linear(4, 2)
optimizer = torch.optim.Adagrad(model.parameters())  # cause
model.cuda()  # cause
model(torch.randn(3, 4).cuda()).sum().backward()
optimizer.step()
