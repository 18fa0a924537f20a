# kind: stale-optimizer

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # cause
model.load_state_dict(nn.Linear(4, 2).cuda().state_dict(), assign=True)  # cause
model(torch.randn(3, 4).cuda()).sum().backward()
optimizer.step()
