# kind: checkpoint-device
import io

import torch
from torch import nn

file = io.BytesIO()
torch.save(nn.Linear(4, 2).to("cuda:1"), file)
file.seek(0)
model = torch.load(file, weights_only=False)  # cause
model(torch.randn(2, 4).cuda())
