# kind: nondeterministic-operator

import torch
from torch import nn

torch.use_deterministic_algorithms(True)  # cause
model = nn.Sequential(
    nn.Conv2d(3, 4, 1),
    nn.AdaptiveAvgPool2d((3, 3)),  # cause
).cuda()
model(torch.rand(2, 3, 8, 8).cuda()).sum().backward()
