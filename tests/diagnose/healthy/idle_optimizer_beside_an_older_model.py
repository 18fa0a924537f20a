import torch
from torch import nn

probed = nn.Linear(2, 2).cuda()
probed(torch.ones(2).cuda()).sum().backward()
model = nn.Linear(2, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
optimizer.step()
