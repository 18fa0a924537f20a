# kind: hardcoded-device

import torch
from torch import nn

model = nn.Linear(4, 3).cuda()
x, y = torch.randn(5, 4).cuda(), torch.randint(3, (5,)).cuda()
outputs = model(x).detach().cpu()  # cause
guess = outputs.argmax(1)
print(guess.eq(y).sum())
